"""A bundle from a later release runs the variants that this one knows."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from edgeproof.runtime import Bundle, InputError, RequirementError, load

V1 = Path(__file__).parent.parent / "formats/v1"


def with_entry(tmp_path, name, changes):
    folder = Path(shutil.copytree(V1 / "bundle", tmp_path / "bundle"))
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["variants"][name] = manifest["variants"]["int8-cpu"] | changes
    (folder / "manifest.json").write_text(json.dumps(manifest))
    shutil.copy(folder / "int8-cpu.onnx", folder / f"{name}.onnx")
    return folder


@pytest.mark.parametrize(
    "changes", [{"target": "npu", "cores": 2}, {"precision": "int4"}, {"tuning": {"clipping": "kl"}}]
)
def test_known_variants_run_and_the_rest_are_named_and_kept(tmp_path, changes):
    folder = with_entry(tmp_path, "later", changes)
    assert len(load(folder, variant="int8-cpu").predict(np.zeros((28, 28), np.uint8))) == 1
    with pytest.raises(RequirementError, match=r"later in .* needs a newer edgeproof"):
        load(folder, variant="later")
    with pytest.raises(InputError, match=r"it has: .*later needs a newer edgeproof"):
        load(folder, variant="typo")
    manifest = Bundle.open(folder).manifest
    assert (manifest.unknown_variants, "later" in manifest.variants) == (("later",), False)
    rewritten = json.loads(manifest.model_copy(update={"batch": 1}).model_dump_json())
    assert rewritten["variants"]["later"] == json.loads((folder / "manifest.json").read_text())["variants"]["later"]
    assert "later_entries" not in rewritten


def test_bench_names_them_and_force_replaces_them(tmp_path, cli):
    with_entry(tmp_path, "int8-npu", {"target": "npu"})
    assert "int8-npu needs a newer edgeproof" in cli("bench", "bundle", "--batch", 1, "--seconds", 0.001)[1]
    assert cli("export", V1 / "model.safetensors", "--out", "bundle", "--precision", "fp32", "--force")[0] == 0


def test_a_damaged_entry_is_not_taken_for_a_later_one(tmp_path):
    with pytest.raises(InputError, match="damaged"):
        Bundle.open(with_entry(tmp_path, "other", {"precision": 8}))
