"""The endpoints."""

import asyncio
import io
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import numpy as np
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ..classifier import Classifier
from ..errors import InputError, reading
from ..images import Batch, read_fitted, to_batch
from ..probes import probe_images
from ..threads import image_threads
from .batcher import Answer, Batcher, UnavailableError
from .gate import refusal
from .hangup import while_connected
from .metrics import Metrics
from .protocol import HEADER_LENGTH, TooLargeError, format_response, parse_request


def facts_of(classifier: Classifier) -> dict[str, str]:
    """Return the facts that an audit by URL binds its verdict to."""
    return {"variant": classifier.variant, "sha256": classifier.sha256, **classifier.engine.runs_on.model_dump()}


class Endpoints:
    def __init__(self, name: str, classifier: Classifier, batcher: Batcher, metrics: Metrics) -> None:
        self._name, self._classifier, self._batcher, self._metrics = name, classifier, batcher, metrics
        self._facts = facts_of(classifier)
        self._decoder = ThreadPoolExecutor(image_threads(), "decoder")
        self._decoding = 0

    def app(self) -> Starlette:
        routes = [
            Route(f"{model}{path}", endpoint, methods=[method])
            for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
            for method, path, endpoint in [
                ("POST", "/infer", self.infer),
                ("GET", "", self.model),
                ("GET", "/ready", self.ready),
            ]
        ]
        routes += [
            Route("/predict", self.predict, methods=["POST"]),
            Route("/v2", self.server),
            Route("/v2/health/live", self.live),
            Route("/v2/health/ready", self.ready),
            Route("/metrics", self.metrics),
        ]
        return Starlette(routes=routes, exception_handlers=dict.fromkeys(_REFUSED, _refused))

    async def infer(self, request: Request) -> Response:
        self._check_model(request)
        inference = parse_request(await request.body(), request.headers.get(HEADER_LENGTH), self._classifier.input)
        logits, seconds = await while_connected(request, self._run(inference.images))
        body, headers = format_response(self._name, inference, logits, self._facts | {"engine_seconds": seconds})
        return Response(body, headers=headers)

    async def predict(self, request: Request) -> Response:
        logits, _ = await while_connected(request, self._run_file(await _uploaded_file(request)))
        (result,) = self._classifier.interpret(logits)
        return JSONResponse(
            {"index": result.index, "label": result.label, "probabilities": result.probabilities.tolist()}
        )

    async def model(self, request: Request) -> Response:
        self._check_model(request)
        classifier = self._classifier
        inputs = [{"name": "images", "datatype": "FP32", "shape": [-1, *classifier.input.chw]}]
        outputs = [{"name": "logits", "datatype": "FP32", "shape": [-1, len(classifier.classes)]}]
        described = {"name": self._name, "versions": ["1"], "platform": "onnx_onnxv1"}
        return JSONResponse(described | {"inputs": inputs, "outputs": outputs, "parameters": self._facts})

    async def server(self, request: Request) -> Response:
        described = {"name": "edgeproof", "version": version("edgeproof"), "extensions": ["binary_tensor_data"]}
        return JSONResponse(described | {"models": [self._name]})

    async def live(self, request: Request) -> Response:
        return JSONResponse({"live": True})

    async def ready(self, request: Request) -> Response:
        self._check_model(request)
        if not self._batcher.healthy:  # A load balancer sends nothing else to a server that is not ready.
            await self._run(probe_images(self._classifier.input))
        return JSONResponse({"name": self._name, "ready": True})

    async def metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def _check_model(self, request: Request) -> None:
        if (request.path_params.get("name", self._name), request.path_params.get("version", "1")) != (self._name, "1"):
            raise HTTPException(404, f"this server has one model: {self._name}, version 1")

    def _decode(self, file: io.BytesIO) -> Batch:
        return to_batch(read_fitted(file, self._classifier.input, "the upload")[None])

    async def _run_file(self, content: bytes) -> Answer:
        if self._decoding >= self._batcher.max_queue:
            raise UnavailableError("the queue is full")
        self._decoding += 1
        try:
            # If this is cancelled, closing the file frees its bytes, and stops a decoder that is still reading them.
            with io.BytesIO(content) as file:
                images = await asyncio.wrap_future(self._decoder.submit(self._decode, file))
        finally:
            self._decoding -= 1
        return await self._run(images)

    async def _run(self, images: Batch) -> Answer:
        if len(images) > self._batcher.max_queue:
            raise TooLargeError(f"a request may hold up to {self._batcher.max_queue:,} images")
        logits, seconds = await self._batcher.submit(images)
        if not np.isfinite(logits).all():
            raise HTTPException(422, f"{self._classifier.variant} gave NaN or infinite logits for these images")
        return logits, seconds


async def _uploaded_file(request: Request) -> bytes:
    """From `curl --data-binary @file`, or from `curl -F image=@file`."""
    content = await request.body()
    if not request.headers.get("content-type", "").startswith("multipart/form-data"):
        return content
    with reading("the upload", "a form with one file"):
        async with request.form(max_files=1, max_fields=8) as form:
            files = [await value.read() for value in form.values() if isinstance(value, UploadFile)]
    if not files:
        raise InputError("the form holds no file")
    return files[0]


_REFUSED = {TooLargeError: 413, InputError: 400, UnavailableError: 503, ClientDisconnect: 499, HTTPException: 0}


async def _refused(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return refusal(error.status_code, error.detail)
    return refusal(next(status for kind, status in _REFUSED.items() if isinstance(error, kind)), str(error))
