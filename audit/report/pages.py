"""Filling the templates. Whatever they print is escaped, so that a name stays text."""

import re
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from importlib.resources import files

from jinja2 import Environment, FunctionLoader, StrictUndefined

from ...runtime.terms import CheckName, wording
from ...runtime.words import first_few, percent, printable, size
from ..result import AuditResult
from .gallery import Gallery
from .wording import caution, engine_in_words, gain, nothing_changed, speed_up


def as_html(result: AuditResult, galleries: Sequence[Mapping[CheckName, Gallery]]) -> str:
    environment = _environment(
        autoescape=True, finalize=lambda value: printable(value) if type(value) is str else value
    )
    return environment.get_template("report.html").render(result=result, galleries=galleries)


def as_markdown(result: AuditResult) -> str:
    return _environment().get_template("summary.md.jinja").render(result=result)


def _code(text: str, *, in_table: bool = False) -> str:
    """A code span: the one place where Markdown, HTML, links, mentions and emoji are all inert."""
    text = printable(text).replace("|", "\\|" if in_table else "|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"


def _environment(**options: object) -> Environment:
    loader = FunctionLoader(lambda name: files("edgeproof.audit.report").joinpath(name).read_text("utf-8"))
    environment = Environment(loader=loader, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, **options)  # type: ignore[arg-type]
    environment.filters.update(first_few=first_few, percent=percent, size=size, code=_code)
    environment.filters.update(caution=caution, engine=engine_in_words, gain=gain, speed_up=speed_up)
    environment.filters.update(nothing_changed=nothing_changed)
    environment.globals.update(wording=wording, version=version("edgeproof"))
    return environment
