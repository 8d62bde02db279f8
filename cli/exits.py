"""Every way in which a command can end, as an exit code. Only a FAIL verdict gives 1."""

import io
import sys
import traceback
from collections.abc import Sequence

import typer

from ..runtime.errors import EdgeproofError, missing_extra
from ..runtime.words import printable
from .app import app

BAD_INPUT = 2
CRASH = 70
BROKEN_PIPE = 141

_TRAIN_EXTRA = (
    "jinja2", "matplotlib", "onnx", "onnx_ir", "onnxscript", "pyautoattack", "safetensors", "scipy", "tomli", "torch",
    "torchdiffeq",
)  # fmt: skip


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A class's name must not crash an ASCII terminal.
    try:
        return app(list(arguments) or ["--help"], prog_name="edgeproof", standalone_mode=False) or 0
    except EdgeproofError as error:
        return _refuse(str(error))
    except typer.TyperException as error:
        return _refuse(" ".join([*error.format_message().split(), "(see --help)"]))
    except OSError as error:
        return _refuse(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except SystemExit:  # Typer and Rich exit with 1 when the reader of a pipe goes away.
        return BROKEN_PIPE
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name in _TRAIN_EXTRA:
            return _refuse(
                f"this needs PyTorch and the rest of the train extra, and {missing_extra(error.name, 'train,cpu')}"
            )
        traceback.print_exc()
        print("edgeproof crashed. This is a bug, not a verdict.", file=sys.stderr)
        return CRASH


def _refuse(message: str) -> int:
    print(f"error: {printable(message)}", file=sys.stderr)
    return BAD_INPUT
