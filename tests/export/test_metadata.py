"""The manual's lines for using a file without edgeproof, against `predict`."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from foreign import linear
from PIL import Image

from edgeproof.export import export
from edgeproof.runtime import InputShape, load

(LINES,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/export.md").read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "scaling",
    [
        {},
        {"stretch": True, "interpolation": "nearest"},
        {"resize": 19, "interpolation": "bicubic", "cropping": "torchvision"},
        {"resize": 19, "stretch": True, "cropping": "transformers"},
    ],
    ids=str,
)
def test_the_manuals_lines_give_the_same_answers(scaling, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    linear("model.onnx", ["n", 3, 16, 16])
    shape = InputShape(channels=3, height=16, width=16, reduces_jpegs=True, **scaling)
    onnx.helper.set_model_props(model := onnx.load("model.onnx"), {"preprocessing": shape.model_dump_json()})
    onnx.save(model, "model.onnx")
    classifier = load(export("model.onnx", out="bundle", precisions=["fp32"], std=0.5, classes=[*"wxyé"]).bundle)
    assert classifier.input == shape
    for size in [(16, 16), (45, 70), (61, 30)]:
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)).save("photo.jpg")
        exec(LINES, found := {})
        np.testing.assert_allclose(found["logits"], classifier.logits("photo.jpg"), atol=1e-4)
        assert capsys.readouterr().out == f"{classifier.predict('photo.jpg')[0].label}\n"
