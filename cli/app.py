"""The commands, in the order in which they are used."""

from importlib.metadata import version
from typing import Annotated

import typer
from typer import Option

from . import deploy, develop
from .spinning import limit_spinning
from .terminal import say

_WITH_TORCH = develop.demo, develop.train, develop.ship, develop.export, develop.audit
_ON_A_DEVICE = deploy.predict, deploy.serve, deploy.verify, deploy.bench, deploy.triton, deploy.doctor, deploy.worker

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"edgeproof {version('edgeproof')}")
        raise typer.Exit


@app.callback()
def root(
    context: typer.Context,
    _: Annotated[bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")] = False,
) -> None:
    """Train, quantize and run robust image classifiers, and re-check them on the shipped file.

    Exit codes: 0 success or PASS, 1 FAIL, 2 bad input, 3 INCONCLUSIVE, 70 a crash.
    """
    if context.invoked_subcommand in [command.__name__ for command in _WITH_TORCH]:
        limit_spinning()


for command in (*_WITH_TORCH, *_ON_A_DEVICE):
    app.command()(command)
