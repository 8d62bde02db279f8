"""NVIDIA's own builder on every graph meant for TensorRT. It builds engines without a GPU, but cannot run them."""

import platform
import re
from collections import Counter

import onnx
import pytest
import torch
import zoo
from torch import nn

from edgeproof.export import export, lint_for_tensorrt
from edgeproof.graph import from_bytes
from edgeproof.runtime import Bundle, InputShape
from edgeproof.runtime.engines.driver import Gpu
from edgeproof.runtime.engines.tensorrt.build import logger, plan_for
from edgeproof.train.models import ApodeConfig
from edgeproof.train.presets import PRESETS

if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
    pytest.skip("tensorrt-rtx is installed on x86-64 Linux only", allow_module_level=True)

import tensorrt_rtx as trt

SHAPES = {"apode": InputShape(channels=1, height=28, width=28), "dcc-ecnn": InputShape(channels=3, height=32, width=32)}


@pytest.fixture
def log(monkeypatch, tmp_path):
    """Every line that the backend's own build logs, with the types of each fused layer."""
    lines, create = [], trt.Builder.create_builder_config

    def detailed(builder):
        config = create(builder)
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        return config

    monkeypatch.setenv("EDGEPROOF_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(trt.Builder, "create_builder_config", detailed)
    monkeypatch.setattr(type(logger(trt)), "log", lambda self, severity, message: lines.extend(message.splitlines()))
    return lines


def convolution_types(file, log):
    """Build an engine, and count its convolutions by the types of their activations and weights."""
    log.clear()
    plan_for(trt, Gpu("An Ada GPU", (8, 9)), file.read_bytes(), rebuild=True)
    layers = [line for line in log if "LayerType: correlation" in line]
    return Counter(tuple(re.findall(r"Datatype: (\w+)", line)[:2]) for line in layers)


def test_every_tensorrt_variant_builds_and_keeps_its_precision(model_name, untrained, npz, sample, tmp_path, log):
    checkpoint = untrained(PRESETS[model_name]["paper"].config, SHAPES[model_name])
    result = export(checkpoint, out=tmp_path / "bundle", data=npz(sample.train.items[:40]), targets=["tensorrt"])
    bundle = Bundle.open(result.bundle)
    total = sum(node.op_type == "Conv" for node in onnx.load(bundle.graph_file("fp32")).graph.node)
    built = {name: convolution_types(bundle.graph_file(name), log) for name in bundle.manifest.variants}
    assert built == {
        "reference": {("Float", "Float"): total},
        "fp32": {("Float", "Float"): total},
        "fp16-tensorrt": {("Half", "Half"): total},
        "int8-tensorrt": {("Int8", "Int8"): total - 1, ("Half", "Half"): 1},
    }


@pytest.mark.parametrize("options", [{"paths": "random"}, {"paths": 2}, {"steps": 2}], ids=str)
def test_other_paths_and_steps_build_and_stay_int8(options, untrained, npz, sample, tmp_path, log):
    data, checkpoint = npz(sample.train.items[:40]), untrained(ApodeConfig(steps=3))
    bundle = Bundle.open(export(checkpoint, out=tmp_path / "b", data=data, targets=["tensorrt"], **options).bundle)
    assert not lint_for_tensorrt(from_bytes(bundle.read_graph("fp32")))
    for name, variant in bundle.manifest.variants.items():
        built = convolution_types(bundle.graph_file(name), log)
        total = sum(node.op_type == "Conv" for node in onnx.load(bundle.graph_file(name)).graph.node)
        if variant.precision == "int8":
            assert built == {("Int8", "Int8"): total - 1, ("Half", "Half"): 1}
        else:
            assert set(built) == {("Half", "Half") if variant.precision == "fp16" else ("Float", "Float")}


def test_the_fp32_that_branches_for_the_cpu_builds_too(untrained, tmp_path, log):
    bundle = export(untrained(ApodeConfig(steps=2)), out=tmp_path / "b", precisions=["fp32"], paths="random").bundle
    assert convolution_types(bundle / "fp32.onnx", log) == {("Float", "Float"): 2 + 2 * 2 * 2}


@pytest.mark.parametrize("name", ["mobilenet", "vit"])
def test_a_third_party_models_variants_build(name, npz, sample, tmp_path, log):
    zoo.exported(name, tmp_path / "model.onnx", opset=17)
    bundle = export(
        tmp_path / "model.onnx", out=tmp_path / "b", data=npz(sample.train.items[:40]), targets=["tensorrt"]
    ).bundle
    for variant, kind in [("fp16-tensorrt", "Half"), ("int8-tensorrt", "Int8")]:
        convolution_types(bundle / f"{variant}.onnx", log)
        assert any(f"Datatype: {kind}" in line for line in log if "LayerType" in line)


class Attention(nn.Module):
    """One block, with heads of a size that the fused kernel takes."""

    def __init__(self, mask):
        super().__init__()
        self.mask = mask
        self.patches, self.norm = nn.Conv2d(3, 128, 4, 4), nn.LayerNorm(128)
        self.qkv, self.out, self.head = nn.Linear(128, 384), nn.Linear(128, 128), nn.Linear(128, 5)

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2)
        heads = self.qkv(self.norm(x)).reshape(-1, 49, 3, 2, 64).permute(2, 0, 3, 1, 4).unbind(0)
        mixed = nn.functional.scaled_dot_product_attention(*heads, attn_mask=self.mask)
        x = x + self.out(mixed.transpose(1, 2).reshape(-1, 49, 128))
        return self.head(x.mean(1))


@pytest.mark.parametrize("mask", [None, torch.ones(49, 49, dtype=torch.bool).tril()], ids=["plain", "masked"])
def test_attention_is_one_kernel_with_at_most_one_more_before_it_and_none_after(mask, npz, sample, tmp_path, log):
    torch.manual_seed(0)
    data = npz(sample.train.items[:40])
    bundle = export(Attention(mask).eval(), out=tmp_path / "b", data=data, crop=28, targets=["tensorrt"]).bundle
    for variant, kind in [("fp16-tensorrt", "Half"), ("int8-tensorrt", "Int8")]:
        convolution_types(bundle / f"{variant}.onnx", log)
        kernels = [line for line in log if "LayerType: " in line]
        (fused,) = (index for index, line in enumerate(kernels) if "_mha_" in line.partition("LayerType")[0])
        dense = [index for index, line in enumerate(kernels) if re.search("LayerType: (gemm|runtime_fusion)", line)]
        assert fused - 2 <= dense[0] and dense[1] == fused + 1
        assert [re.findall(r"Datatype: (\w+)", kernels[i])[0] for i in (dense[0], fused, dense[1])] == [
            kind,
            "Half",
            kind,
        ]
