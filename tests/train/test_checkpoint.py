import pytest
import safetensors
import safetensors.torch
import torch

from edgeproof.runtime import InputError
from edgeproof.train import load_checkpoint, save_checkpoint


def test_saving_and_loading_keeps_everything(checkpoints, model_name, tmp_path):
    first = load_checkpoint(checkpoints[model_name])
    save_checkpoint(first, tmp_path / "copy")
    second = load_checkpoint(tmp_path / "copy")
    assert (second.info, second.fingerprints.packed()) == (first.info, first.fingerprints.packed())
    torch.testing.assert_close(second.model.state_dict(), first.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:20_000] + bytes(100) + content[20_100:],
        lambda content: content.replace(b"Trouser", b"Tractor"),
        lambda content: b"version https://git-lfs.github.com/spec/v1\n",
    ],
)
def test_a_damaged_checkpoint_is_named(checkpoints, tmp_path, damage):
    (tmp_path / "broken").write_bytes(damage(checkpoints["apode"].read_bytes()))
    with pytest.raises(InputError, match="broken is damaged"):
        load_checkpoint(tmp_path / "broken")


def test_other_weights_and_later_formats_are_told_apart_from_damage(tmp_path):
    safetensors.torch.save_file({"weight": torch.zeros(1)}, tmp_path / "other")
    with pytest.raises(InputError, match="not written by `edgeproof train`"):
        load_checkpoint(tmp_path / "other")
    safetensors.torch.save_file({"weight": torch.zeros(1)}, tmp_path / "later", {"edgeproof": '{"format_version": 3}'})
    with pytest.raises(InputError, match=r"format version 3.*upgrade"):
        load_checkpoint(tmp_path / "later")
