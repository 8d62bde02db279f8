import http.client
import io
import json
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from servers import request, running

from edgeproof.datasets import load_dataset
from edgeproof.export import export
from edgeproof.runtime import InputError, InputShape, load
from edgeproof.runtime.images import to_batch
from edgeproof.runtime.server.protocol import parse_request
from edgeproof.train.models import DccEcnnConfig

SLOW = """
import time
from edgeproof.runtime.classifier import Classifier
run = Classifier.run
Classifier.run = lambda self, batch: time.sleep(0.4) or run(self, batch)
"""
ONE = np.full((1, 1, 28, 28), 0.5, np.float32)


@pytest.fixture(scope="module")
def server(bundles):
    with running(bundles["dcc-ecnn"], "--variant", "int8-cpu", "--max-request-mb", 3) as found:
        yield found


@pytest.fixture(scope="module")
def classifier(bundles):
    return load(bundles["dcc-ecnn"], variant="int8-cpu")


def metrics(server):
    families = text_string_to_metric_families(server.ask("/metrics")[1].decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("count", [0, 1, 70])
def test_nvidias_client_gets_the_logits_that_predict_gives(server, classifier, sample, binary, count):
    triton = pytest.importorskip("tritonclient.http")
    pixels = sample.test.items[:count]
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("dcc-ecnn", "1")
        assert not client.is_model_ready("another")
        assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
        assert client.get_model_metadata("dcc-ecnn")["inputs"][0]["shape"] == [-1, 1, 28, 28]
        tensor = triton.InferInput("images", [count, 1, 28, 28], "FP32").set_data_from_numpy(to_batch(pixels), binary)
        for outputs in (None, [triton.InferRequestedOutput("logits", binary)]):
            result = client.infer("dcc-ecnn", [tensor], outputs=outputs, request_id="7")
            np.testing.assert_array_equal(result.as_numpy("logits"), classifier.logits(pixels))
            assert result.get_response()["id"] == "7"


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize("how", [("--data-binary", "@{}"), ("-F", "image=@{}")])
def test_curl_gets_the_answer_that_predict_gives(server, classifier, sample, tmp_path, how):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(sample.test.items[0, ..., 0]).resize((300, 200)).convert("CMYK").save(
        file := tmp_path / "a.JPG", exif=exif
    )
    command = ["curl", "-sS", "--noproxy", "*", how[0], how[1].format(file), f"{server.url}/predict"]
    (expected,) = classifier.predict(file)
    answer = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert answer == {
        "index": expected.index,
        "label": expected.label,
        "probabilities": expected.probabilities.tolist(),
    }


@pytest.mark.parametrize("kind", ["HEIF", "AVIF"])
def test_a_phones_photo_is_answered(server, classifier, sample, kind):
    photo = saved(Image.fromarray(sample.test.items[2, ..., 0]).resize((84, 84)), kind, quality=95)
    assert json.loads(server.ask("/predict", photo)[1])["index"] == classifier.predict(sample.test.items[2])[0].index


def test_a_checkerboard_is_one_tensor_to_training_data_the_api_the_command_and_the_server(untrained, cli, tmp_path):
    shape = InputShape(channels=3, height=32, width=32)
    bundle = export(untrained(DccEcnnConfig(depths=(1, 1, 1)), shape), out=tmp_path / "b", targets=["cpu"]).bundle
    squares = (np.indices((900, 1300)) // 97).sum(axis=0) % 2
    board = np.uint8([[255, 0, 0], [0, 0, 255]])[squares]
    for name in "ab":
        (tmp_path / "photos" / name).mkdir(parents=True)
        Image.fromarray(board).save(file := tmp_path / "photos" / name / "board.png")
    trained_on = load_dataset(tmp_path / "photos").train.pixels(shape)[:1]
    answers = [load(bundle).predict(form)[0].probabilities.tolist() for form in (trained_on, board, file)]
    answers.append(json.loads(cli("predict", bundle, file, "--json")[1])[0]["probabilities"])
    with running(bundle) as found:
        answers.append(json.loads(found.ask("/predict", file.read_bytes())[1])["probabilities"])
    assert answers == [answers[0]] * 5
    assert answers[0] != load(bundle).predict(board[..., ::-1])[0].probabilities.tolist()


BINARY = json.dumps(
    {
        "inputs": [
            {"name": "images", "datatype": "FP32", "shape": ONE.shape, "parameters": {"binary_data_size": ONE.nbytes}}
        ]
    }
).encode()
LENGTH = {"Inference-Header-Content-Length": len(BINARY)}
RAW = {"Inference-Header-Content-Length": 0}


def test_a_raw_request_is_one_image_and_is_answered_in_binary(server, classifier, sample):
    image = to_batch(sample.test.items[:1])
    status, answer = server.ask(server.infer, image.tobytes(), RAW)
    (output,) = json.loads(answer[:-40])["outputs"]
    assert (status, output["shape"], output["parameters"]) == (200, [1, 10], {"binary_data_size": 40})
    assert answer[-40:] == classifier.run(image).tobytes()


def test_data_may_be_nested_in_any_way_that_keeps_its_order():
    images, shape = np.random.default_rng(0).random((2, 3, 4, 5), np.float32), InputShape(channels=3, height=4, width=5)
    for nesting in [(120,), (2, 60), (2, 3, 20), (6, 4, 5), (2, 3, 4, 5)]:
        found = parse_request(request(images, data=images.reshape(nesting).tolist()), None, shape)
        np.testing.assert_array_equal(found.images, images)
    for nesting in [(2, 4, 5, 3), (2, 20, 3), (60, 2)]:
        with pytest.raises(InputError, match="its data has"):
            parse_request(request(images, data=images.reshape(nesting).tolist()), None, shape)


@pytest.mark.parametrize(
    ("body", "headers", "status", "cause"),
    [
        (b"", {}, 400, "not an inference request"),
        (b"[" * 100_000, {}, 400, "not an inference request"),
        (request(ONE, name="path"), {}, 400, "one input"),
        (request(ONE, datatype="INT64"), {}, 400, "FP32"),
        (request(ONE, shape=[]), {}, 400, "shape"),
        (request(ONE, shape=[10**9, 1, 28, 28]), {}, 400, "its data has"),
        (request(ONE, shape=[10**4298, 1, 28, 28]), {}, 400, "not an inference request"),
        (request(ONE, data=["0.5"] * 784), {}, 400, "not an inference request"),
        (request(ONE, data=[[[[0.5], [0.5, 0.5]]]]), {}, 400, "differ in length"),
        (request(ONE * 255), {}, 400, "must be in [0, 1]"),
        (request(ONE * np.nan), {}, 400, "NaN"),
        (request(ONE, data=[1e300] * 784), {}, 400, "infinite"),
        (BINARY + (ONE * np.nan).tobytes(), LENGTH, 400, "NaN"),
        (BINARY + ONE.tobytes()[:-1], LENGTH, 400, "that many bytes"),
        (BINARY + ONE.tobytes(), {"Inference-Header-Content-Length": "-1"}, 400, "number of bytes"),
        (ONE.tobytes() * 4, RAW, 400, "one FP32 image"),
        ((ONE * 255).tobytes(), RAW, 400, "must be in [0, 1]"),
        (request(ONE, data=[[0.5] * 28] * 27), {}, 400, "its data has"),
        (request(ONE), {"Content-Encoding": "gzip"}, 415, "compressed"),
        (request(ONE), {"Host": "rebound.example:8000"}, 403, "localhost"),
        (b"[" + b"0," * 1_100_000, {}, 413, "binary tensor"),
        (request(ONE.repeat(513, 0)), {}, 413, "512 images"),
        (b"", {"Content-Length": 10**12}, 413, "bytes"),
        ([bytes(2**20)] * 3 + [b"!"], {}, 413, "bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_its_cause_and_harms_nothing(server, classifier, body, headers, status, cause):
    found, answer = server.ask(server.infer, body, headers)
    assert (found, cause in json.loads(answer)["error"]) == (status, True), answer
    np.testing.assert_array_equal(server.logits(ONE), classifier.run(ONE))


@pytest.mark.parametrize(
    ("body", "kind", "cause"),
    [
        (b"junk", "image/png", "not an image"),
        (saved(Image.effect_noise((64, 64), 9), "PNG")[:500], "image/png", "truncated"),
        (saved(Image.new("1", (9000, 9000)), "PNG"), "image/png", "the limit is"),
        (b"junk", "multipart/form-data; boundary=b", "form"),
        (b"junk", "multipart/form-data", "form"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_gets_its_cause(server, body, kind, cause):
    status, answer = server.ask("/predict", body, {"Content-Type": kind})
    assert (status, cause in json.loads(answer)["error"]) == (400, True), answer


@given(
    st.lists(
        st.tuples(
            st.integers(0, 150),
            st.integers(0, 3),
            st.binary(max_size=3) | st.sampled_from([b"null", b"-", b"[]", b"1e999"]),
        ),
        max_size=3,
    ),
    st.booleans(),
)
def test_a_mangled_request_is_read_or_refused(edits, binary):
    body = bytearray(BINARY + ONE.tobytes() if binary else request(ONE))
    for start, length, replacement in edits:
        body[start : start + length] = replacement
    try:
        images = parse_request(
            bytes(body), str(len(BINARY)) if binary else None, InputShape(channels=1, height=28, width=28)
        ).images
    except InputError:
        assert edits
    else:
        assert (images.shape, images.dtype, 0 <= images.min() <= images.max() <= 1.001) == (ONE.shape, np.float32, True)


def test_clients_share_batches_get_their_own_answers_and_are_turned_away_when_the_queue_is_full(bundles, sample):
    images = to_batch(sample.test.items[:24])
    expected = load(bundles["dcc-ecnn"]).run(images)
    with running(bundles["dcc-ecnn"], "--max-queue", 8, "--max-batch", 4, setup=SLOW) as slow:
        with socket.create_connection(("127.0.0.1", slow.port)) as dropped:
            dropped.sendall(f"POST {slow.infer} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{{".encode())
        with ThreadPoolExecutor(24) as clients:
            answers = list(clients.map(slow.logits, images[:, None]))
        counts = metrics(slow)
    served = [index for index, answer in enumerate(answers) if not isinstance(answer, int)]
    np.testing.assert_allclose(np.concatenate([answers[index] for index in served]), expected[served], atol=1e-5)
    assert counts["edgeproof_requests_total", "503"] == 24 - len(served) > 0
    assert counts["edgeproof_batch_images_sum",] == len(served) > counts["edgeproof_batch_images_count",]
    assert counts["edgeproof_batch_images_bucket", "4.0"] == counts["edgeproof_batch_images_count",]
    assert ("edgeproof_requests_total", "500") not in counts


HELD = """
import os, time
from edgeproof.runtime.classifier import Classifier
from edgeproof.runtime.server import routes
def held(call):
    def wrapper(*arguments):
        with open(os.environ["CALLS"], "a") as calls:
            calls.write("x")
        while os.path.exists(os.environ["HOLD"]):
            time.sleep(0.01)
        return call(*arguments)
    return wrapper
"""


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("stage", ["routes.read_fitted", "Classifier.run"])
def test_work_whose_client_has_hung_up_is_dropped(bundles, tmp_path, stage):
    calls, hold, decoding = tmp_path / "calls", tmp_path / "hold", stage == "routes.read_fitted"
    hold.touch()
    options, setup = (
        ("--max-batch", 1, "--max-queue", 4),
        f"{HELD}{stage} = held({stage})\nroutes.image_threads = lambda: 1",
    )
    with running(bundles["dcc-ecnn"], *options, setup=setup, CALLS=str(calls), HOLD=str(hold)) as found:
        path, body = ("/predict", saved(Image.new("L", (28, 28)), "PNG")) if decoding else (found.infer, request(ONE))
        with ExitStack() as clients:
            for _ in range(6):
                client = clients.enter_context(closing(http.client.HTTPConnection("127.0.0.1", found.port)))
                client.request("POST", path, body)
                eventually(calls.exists)
            accepted = 4 if decoding else 5
            eventually(lambda: metrics(found).get(("edgeproof_requests_total", "503")) == 6 - accepted)
        try:
            eventually(lambda: metrics(found).get(("edgeproof_requests_total", "499")) == accepted)
            assert metrics(found)["edgeproof_queued_images",] == 0
        finally:
            hold.unlink()
        assert (found.ask(path, body)[0], calls.read_text()) == (200, "xx")
        found.process.terminate()
        assert found.process.stderr.read() == ""


def test_a_stop_answers_what_was_accepted_and_exits_0(bundles):
    with running(bundles["dcc-ecnn"], "--max-batch", 1, setup=SLOW) as slow, ThreadPoolExecutor(3) as clients:
        answers = [clients.submit(slow.logits, ONE) for _ in range(3)]
        while metrics(slow)["edgeproof_queued_images",] < 2 and not answers[0].done():
            time.sleep(0.01)
        slow.process.terminate()
        assert [answer.result().shape for answer in answers] == [(1, 10)] * 3
        assert (slow.process.wait(10), slow.process.stderr.read()) == (0, "")


def test_a_failing_engine_is_not_ready_until_it_works_again(bundles, tmp_path):
    setup = SLOW.replace("time.sleep(0.4)", f"(__import__('os').path.exists({str(tmp_path / 'fault')!r}) and 1 / 0)")
    with running(bundles["apode"], setup=setup) as found:
        (tmp_path / "fault").touch()
        assert (found.logits(ONE), found.ask("/v2/health/ready")[0]) == (503, 503)
        (tmp_path / "fault").unlink()
        assert (found.ask("/v2/health/ready")[0], found.logits(ONE).shape) == (200, (1, 10))


def test_a_connection_that_never_finishes_its_headers_is_closed_and_a_slow_answer_is_not(bundles):
    setup = SLOW + "from edgeproof.runtime.server import connection; connection.IDLE_SECONDS = 0.15"
    setup += "; from edgeproof.runtime.server import gate; gate.UPLOAD_SECONDS = 0.3"
    with running(bundles["apode"], setup=setup) as found:
        with socket.create_connection(("127.0.0.1", found.port), timeout=10) as silent:
            silent.sendall(b"GET /v2 HT")
            assert silent.recv(1) == b""
        assert found.logits(ONE).shape == (1, 10)


def test_a_random_path_is_drawn_for_each_call_and_never_taken_or_told(bundles):
    with running(bundles["apode"], "--variant", "reference") as found:
        assert len({found.logits(ONE).tobytes() for _ in range(20)}) > 3
        assert b"path" not in found.ask("/v2/models/apode")[1] + found.ask(found.infer, request(ONE))[1]
        with_path = json.loads(request(ONE))
        with_path["inputs"].append({"name": "path", "datatype": "INT64", "shape": [4], "data": [0] * 4})
        assert found.ask(found.infer, json.dumps(with_path))[0] == 400


def test_an_api_key_guards_everything_but_health(bundles):
    with running(bundles["apode"], EDGEPROOF_API_KEY="secret") as found:
        for path, body in [("/v2", None), ("/metrics", None), (found.infer, request(ONE))]:
            keys = [
                {},
                {"Authorization": "Bearer wrong"},
                {"Authorization": "Bearer é"},
                {"Authorization": "Bearer secret"},
            ]
            assert [found.ask(path, body, key)[0] for key in keys] == [401, 401, 401, 200]
        assert found.ask("/v2/health/ready")[0] == 200


def test_an_open_address_needs_a_key_and_a_taken_port_is_named(cli, bundles, server):
    for options, cause in [
        (("--host", "0.0.0.0"), "--no-auth"),
        (("--port", server.port), "in use"),
        (("--name", "a/b"), "name"),
    ]:
        code, _, err = cli("serve", bundles["apode"], *options)
        assert (code, err.count("\n"), cause in err) == (2, 1, True)
