"""Our repositories in the real Triton server, with `triton_backend.py` in place of the backends that they name."""

import inspect
import json
import os
import socket
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import triton_backend
from servers import Server, request, running

from edgeproof.runtime import Bundle, load
from edgeproof.runtime.engines import BACKENDS
from edgeproof.runtime.images import to_batch
from edgeproof.runtime.probes import TOLERANCE, logit_error
from edgeproof.runtime.triton import write_triton


@pytest.fixture(scope="module")
def models(bundles):
    """The bundle and variant behind each name in the repository."""
    return {
        f"{name}.{variant}": (bundle, variant)
        for name, bundle in zip(bundles, map(Bundle.open, bundles.values()), strict=True)
        for variant in bundle.manifest.variants
        if not bundle.paths_of(variant)
    }


@pytest.fixture(scope="module")
def triton(tools, models, tmp_path_factory):
    folder, home = tmp_path_factory.mktemp("triton"), tools / "triton/pytriton/tritonserver"
    for name, (bundle, variant) in models.items():
        config = write_triton(bundle.folder, out=folder / "models", name=name, variant=variant).model / "config.pbtxt"
        config.write_text(config.read_text().replace("KIND_GPU", "KIND_CPU"))
    # The server's Python ignores PYTHONPATH.
    stand_in = f"import sys; sys.path.insert(0, {str(tools / 'triton/site')!r})\n{inspect.getsource(triton_backend)}"
    for backend in {each.triton_backend for each in BACKENDS.values()}:
        (folder / "backends" / backend).mkdir(parents=True)
        (folder / "backends" / backend / "model.py").write_text(stand_in)
    (folder / "backends/python").symlink_to(home / "backends/python")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        home / "bin/tritonserver", f"--model-repository={folder}/models", f"--backend-directory={folder}/backends",
        "--http-address=127.0.0.1", f"--http-port={port}", "--allow-grpc=false", "--allow-metrics=false",
        "--disable-auto-complete-config",
    ]  # fmt: skip
    environment = os.environ | {
        "PYTHONHOME": sys.base_prefix,
        "LD_LIBRARY_PATH": f"{sysconfig.get_config_var('LIBDIR')}:{tools / 'triton/nvidia_pytriton.libs'}",
    }
    log = folder / "log"
    with log.open("w") as file, subprocess.Popen(command, env=environment, stdout=file, stderr=file) as process:
        try:
            server, deadline = Server(process, "apode.fp32", port), time.monotonic() + 300
            while not is_ready(server):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            yield server
        finally:
            process.terminate()


def is_ready(server):
    with suppress(ConnectionError):
        return server.ask("/v2/health/ready")[0] == 200
    return False


def test_every_variant_loads_and_gives_our_answers_at_any_batch_size(triton, models, sample, record_property):
    images = to_batch(sample.test.items[:36])
    for name, (bundle, variant) in models.items():
        found = np.concatenate([replace(triton, name=name).logits(batch) for batch in np.split(images, [1, 4])])
        expected = load(bundle.folder, variant=variant).run(images)
        record_property(name, error := logit_error(found, expected))
        assert error < TOLERANCE[bundle.variant(variant).precision] / 4, name


def test_it_gathers_requests_into_batches_and_gives_each_its_own_answer(triton, bundles, sample):
    server, images = replace(triton, name="dcc-ecnn.fp32"), to_batch(sample.test.items[:96])

    def executions():
        return json.loads(server.ask(f"/v2/models/{server.name}/stats")[1])["model_stats"][0]["execution_count"]

    before = executions()
    with ThreadPoolExecutor(16) as pool:
        found = np.concatenate(list(pool.map(server.logits, images[:, None])))
    assert logit_error(found, load(bundles["dcc-ecnn"]).run(images)) < 1e-4
    assert executions() - before < len(images)


@pytest.mark.parametrize("variant", ["fp32", "int8-openvino"])
def test_it_names_the_classes(triton, bundles, sample, variant):
    server, asked = replace(triton, name=f"apode.{variant}"), json.loads(request(to_batch(sample.test.items[:1])))
    asked["outputs"] = [{"name": "logits", "parameters": {"classification": 1}}]
    (best,) = json.loads(server.ask(server.infer, json.dumps(asked).encode())[1])["outputs"][0]["data"]
    (expected,) = load(bundles["apode"], variant=variant).predict(sample.test.items[:1])
    assert best.split(":")[1:] == [str(expected.index), expected.label]


def test_our_server_answers_raw_and_nested_requests_as_it_does(triton, bundles, sample):
    images = to_batch(sample.test.items[:2])

    def answers(server):
        status, body = server.ask(server.infer, images[0].tobytes(), {"Inference-Header-Content-Length": 0})
        assert status == 200, body
        yield json.loads(body[:-40])["outputs"][0], np.frombuffer(body[-40:], "<f4")
        for nesting in [(-1,), (2, -1), (2, 28, 28), images.shape]:
            status, body = server.ask(server.infer, request(images, data=images.reshape(nesting).tolist()))
            assert status == 200, body
            (output,) = json.loads(body)["outputs"]
            yield output, output.pop("data")

    with running(bundles["apode"]) as ours:
        for (output, logits), (their_output, their_logits) in zip(answers(ours), answers(triton), strict=True):
            assert output == their_output
            assert logit_error(logits, their_logits) < 1e-4
