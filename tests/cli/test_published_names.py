"""`hf:NAME` and `timm:NAME` reach their library as they were typed, whatever a system's paths would make of them."""

from pathlib import PureWindowsPath

import pytest

from edgeproof.audit import audit
from edgeproof.export import export, ship
from edgeproof.graph import original
from edgeproof.runtime import InputError


@pytest.fixture(params=["hf", "timm"])
def library(request, monkeypatch):
    """A prefix whose loader only says what it was asked for."""

    def load(name):
        raise InputError(f"asked for <{name}>")

    monkeypatch.setitem(original._LIBRARIES, request.param, load)
    return request.param


@pytest.mark.parametrize("kind", [str, PureWindowsPath])
def test_a_function_keeps_the_slash_of_a_hub_name(library, kind, few, tmp_path):
    model, out = kind(f"{library}:org/name"), tmp_path / "bundle"
    for call in (
        lambda: export(model, out=out),
        lambda: ship(model, data=few, out=out, report=tmp_path / "report"),
        lambda: audit(model, data=few),
    ):
        with pytest.raises(InputError, match="<org/name>"):
            call()


def test_a_command_makes_no_path_of_a_name(library, cli, few):
    name = "//server/share/folder"  # After a prefix, a path on any system loses one of the first two slashes.
    for arguments in (
        ["export", f"{library}:{name}", "--out", "bundle"],
        ["ship", f"{library}:{name}", "--out", "bundle"],
        ["audit", f"{library}:{name}"],
        ["audit", f"{library}:other", "--reference", f"{library}:{name}"],
    ):
        code, _, errors = cli(*arguments, "--data", few)
        assert code == 2 and f"<{name}>" in errors, arguments
