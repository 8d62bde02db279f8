"""A running `edgeproof serve` as the engine that judges."""

import http.client
import json
import os
import time
from typing import Any
from urllib.parse import quote, urlsplit

import numpy as np

from ...runtime import Bundle, InputError, RequirementError
from ...runtime.engines import Engine, EngineIdentity, Logits
from ...runtime.errors import describe, reading
from ...runtime.images import Batch
from ...runtime.paths import EulerPath
from ...runtime.server.protocol import HEADER_LENGTH
from ...runtime.server.run import API_KEY_VARIABLE

_REQUEST_BYTES = 2**22
_LARGEST_ANSWER = 2**26
_TIMEOUT_SECONDS = 120
_PAUSES = (0, 0.1, 1, 3)


class RemoteEngine(Engine):
    """A server at one address, which is reached through no proxy and after no redirect."""

    def __init__(self, url: str, bundle: Bundle) -> None:
        with reading(url, "a URL"):
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.username is not None:
                raise InputError(f"--url must be like http://host:8000, with any API key in {API_KEY_VARIABLE}")
            kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
            self._connection = kind(parts.hostname, parts.port, timeout=_TIMEOUT_SECONDS)
        key, self._url, root = (
            os.environ.get(API_KEY_VARIABLE, "").strip(),
            url,
            parts.path.partition("/v2")[0].rstrip("/"),
        )
        self._headers = {"authorization": f"Bearer {key}"} if key else {}
        with reading(url, "an `edgeproof serve`"):
            self._path = f"{root}/v2/models/{quote(json.loads(self._ask(f'{root}/v2')[0])['models'][0], safe='')}"
            self._facts = json.loads(self._ask(self._path)[0])["parameters"]
            self._identity, self.variant = EngineIdentity.model_validate(self._facts), str(self._facts["variant"])
            variant = bundle.manifest.variants.get(self.variant)
            if variant is None or variant.sha256 != self._facts["sha256"]:
                raise InputError(f"{url} serves a {self.variant} that is not the file in {bundle.folder}")
        self.classes, self.min_batch = len(bundle.manifest.classes), 1
        self.max_batch = max(1, min(32, _REQUEST_BYTES // (4 * int(np.prod(bundle.manifest.input.chw)))))
        self._engine_seconds = 0.0

    @property
    def runs_on(self) -> EngineIdentity:
        return self._identity

    def latency_ms(self, images: Batch, path: EulerPath | None = None) -> float:
        """Give the time of one call as the server measured it, without the network."""
        self.run(images)
        return 1000 * self._engine_seconds

    def _run_batch(self, images: Batch, path: EulerPath | None) -> Logits:
        tensor = {
            "name": "images",
            "datatype": "FP32",
            "shape": images.shape,
            "parameters": {"binary_data_size": images.nbytes},
        }
        header = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
        body, headers = self._ask(
            f"{self._path}/infer", header + images.astype("<f4").tobytes(), {HEADER_LENGTH: str(len(header))}
        )
        if not body:  # It withholds logits that are not finite, which count as wrong: find the images that have them.
            singly = [self._run_batch(image[None], path) for image in images] if len(images) > 1 else None
            return np.concatenate(singly) if singly else np.full((1, self.classes), np.nan, np.float32)
        with reading(self._url, "an `edgeproof serve`"):
            split = int(headers[HEADER_LENGTH])
            facts = json.loads(body[:split])["parameters"]
            self._engine_seconds = float(facts.pop("engine_seconds"))
            if facts != self._facts:
                raise InputError(f"{self._url} changed its model or its engine during the audit")
            return np.frombuffer(body[split:], "<f4").reshape(len(images), self.classes).copy()

    def _ask(self, path: str, body: bytes | None = None, headers: dict[str, str] | None = None) -> tuple[bytes, Any]:
        """Tries again on a busy server, or on a connection that it closed while the attack was computing."""
        problem = ""
        for pause in _PAUSES:
            time.sleep(pause)
            try:
                self._connection.request("GET" if body is None else "POST", path, body, self._headers | (headers or {}))
                response = self._connection.getresponse()
                content = response.read(_LARGEST_ANSWER)
            except (OSError, http.client.HTTPException) as error:
                self._connection.close()
                problem = describe(error)
                continue
            if response.status in (200, 422):
                return content if response.status == 200 else b"", response.headers
            hint = f" (set {API_KEY_VARIABLE})" * (response.status == 401)
            problem = f"it answered {response.status}{hint}: {content[:200].decode(errors='replace')}"
            if response.status != 503:
                break
        raise RequirementError(f"cannot use {self._url}: {problem}")
