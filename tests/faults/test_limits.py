"""Input past a stated limit is refused without the memory that it asks for. No file names one outside its folder."""

import gzip
import io
import json
import pickle
import shutil
import struct
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from servers import running

from edgeproof.runtime import EdgeproofError, load
from edgeproof.runtime.bundle import sha256

BUNDLE = Path(__file__).parent.parent / "formats/v1/bundle"
# The cap is on what the process takes beyond its libraries and threads, which differ between machines.
CAP = """
import resource
def cap():
    taken = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (taken + 2**28,) * 2)
"""
READ = """
import pathlib, sys
from edgeproof.datasets import load_dataset
from edgeproof.runtime import InputError
from edgeproof.runtime.images import stored_shape
cap()
try:
    (stored_shape if sys.argv[1].endswith(".png") else load_dataset)(pathlib.Path(sys.argv[1]))
except InputError as error:
    print(error)
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the memory cap is Linux's")


def huge_png(side):
    Image.new("RGB", (1, 1)).save(file := io.BytesIO(), "PNG")
    content = bytearray(file.getvalue())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


def image(folder):
    (folder / "huge.png").write_bytes(huge_png(9400))
    return folder / "huge.png"


def idx(folder):
    (folder / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(struct.pack(">4I", 0x803, 2**24, 28, 28)))
    return folder


def archive(folder):
    with zipfile.ZipFile(folder / "data.npz", "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("images.npy", bytes(100))
        file.infolist()[0].file_size = 9 * 2**30
    return folder / "data.npz"


def cifar(folder):
    (folder / "data_batch_1").write_bytes(pickle.EMPTY_DICT + pickle.LONG_BINPUT + b"\xff\xff\xff\x7f" + pickle.STOP)
    return folder


@pytest.mark.parametrize(
    ("make", "cause"),
    [(image, "the limit is 80,000,000"), (idx, "the limit is 8"), (archive, "the limit is 8"), (cifar, "more objects")],
)
def test_a_small_file_that_unpacks_past_a_limit_is_refused_under_a_memory_cap(make, cause, tmp_path):
    assert cause in subprocess.check_output([sys.executable, "-c", CAP + READ, make(tmp_path)], text=True, timeout=60)


def test_the_server_refuses_huge_requests_under_a_memory_cap():
    setup = f"{CAP}\nimport signal\nsignal.signal(signal.SIGUSR1, lambda *_: cap())"
    with running(BUNDLE, setup=setup) as server:
        Image.new("L", (28, 28)).save(photo := io.BytesIO(), "PNG")
        assert server.ask("/predict", photo.getvalue())[0] == 200
        server.process.send_signal(10)
        assert server.ask(server.infer, b"", {"content-length": str(2**33)})[0] == 413
        assert server.ask(server.infer, b'{"inputs": [' + b"[]," * 5_000_000 + b"[]]}")[0] == 413
        status, body = server.ask("/predict", huge_png(9400))
        assert (status, b"the limit is 80,000,000" in body) == (400, True)
        assert server.ask("/predict", photo.getvalue())[0] == 200


def test_a_bundles_graph_cannot_take_its_weights_from_another_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bundle = Path(shutil.copytree(BUNDLE, tmp_path / "bundle"))
    model = onnx.load(bundle / "fp32.onnx")
    weights = max(model.graph.initializer, key=lambda tensor: np.prod(tensor.dims))
    (tmp_path / "private.bin").write_bytes(weights.raw_data)
    onnx.external_data_helper.set_external_data(weights, "private.bin")
    weights.ClearField("raw_data")
    (bundle / "fp32.onnx").write_bytes(model.SerializeToString())
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["variants"]["fp32"]["sha256"] = sha256(model.SerializeToString())
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(EdgeproofError, match=r"fp32\.onnx"):
        load(bundle, variant="fp32")
