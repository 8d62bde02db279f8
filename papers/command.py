"""What the experiments' commands share."""

import argparse
import io
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from edgeproof.runtime import EdgeproofError
from edgeproof.runtime.atomic import write_file


def parser_for(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=Path("edgeproof-papers"), help="default: %(default)s")
    return parser


def run(main: Callable[[], None]) -> None:
    try:
        main()
    except (EdgeproofError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """In Markdown."""
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])


def save_plot(figure: Figure, file: Path) -> None:
    figure.savefig(image := io.BytesIO(), format="png")
    write_file(file, image.getvalue())
    print(f"Wrote {file}", file=sys.stderr)
