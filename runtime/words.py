"""Values as a person reads them."""


def printable(text: object) -> str:
    """A file or class name stays text: it cannot break a line or steer a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def points(share: float) -> str:
    return f"{round(100 * share, 1) + 0.0}"  # Adding zero turns -0.0 into 0.0.


def size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.0f} kB"
