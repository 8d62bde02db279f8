"""Values as a person reads them."""

from collections.abc import Sequence

from .errors import InputError

__all__ = ["first_few", "fraction", "percent", "points", "printable", "size"]


def printable(text: object) -> str:
    """Escape unprintable characters, so that a file or class name cannot break a line or steer a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def first_few(names: Sequence[object], most: int = 3) -> str:
    shown = list(map(str, names[:most]))
    return ("; " if any("," in name for name in shown) else ", ").join(shown) + f" and {len(names) - most:,} more" * (
        len(names) > most
    )


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def points(share: float) -> str:
    return f"{round(100 * share, 1) + 0.0}"  # Adding zero turns -0.0 into 0.0.


def size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.0f} kB"


def fraction(option: str, text: str) -> float:
    numerator, slash, denominator = text.partition("/")
    try:
        return float(numerator) / (float(denominator) if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise InputError(f"--{option} must be a number such as 0.1 or 8/255, not {text!r}") from None
