"""What every request passes first: who may ask, and how much the server will hold for them."""

import asyncio
import hmac
import ipaddress
import time

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .metrics import Metrics

UPLOAD_SECONDS = 60

_OPEN_PATHS = ("/v2/health/live", "/v2/health/ready")
_BODIES_HELD = 4
"""How many bodies of the largest size may be in memory at once."""


def refusal(status: int, message: str) -> JSONResponse:
    headers = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}.get(status)
    return JSONResponse({"error": message}, status, headers)


class Gate:
    def __init__(self, app: ASGIApp, metrics: Metrics, *, api_key: str | None, local_only: bool, max_body: int) -> None:
        self._app, self._metrics, self._api_key = app, metrics, api_key
        self._local_only, self._max_body = local_only, max_body
        self._held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, received, arrived = time.perf_counter(), 0, False

        async def limited() -> Message:
            nonlocal received, arrived
            if arrived:  # All that can still come is the client's hanging up, which has no deadline.
                return await receive()
            try:
                message = await asyncio.wait_for(receive(), start + UPLOAD_SECONDS - time.perf_counter())
            except asyncio.TimeoutError:
                raise HTTPException(408, f"the request did not arrive within {UPLOAD_SECONDS} seconds") from None
            arrived = not message.get("more_body", False)
            received += (size := len(message.get("body", b"")))
            self._held += size
            if received > self._max_body:
                raise HTTPException(413, self._too_large)
            if self._held > _BODIES_HELD * self._max_body:
                raise HTTPException(503, "the server holds too many uploads")
            return message

        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.requests.labels(message["status"]).inc()
                if scope["method"] == "POST":
                    self._metrics.request_seconds.observe(time.perf_counter() - start)
            await send(message)

        try:
            await (self._refuse(scope["path"], Headers(scope=scope)) or self._app)(scope, limited, counted)
        finally:
            self._held -= received

    @property
    def _too_large(self) -> str:
        return f"a request may hold up to {self._max_body:,} bytes"

    def _refuse(self, path: str, headers: Headers) -> JSONResponse | None:
        if path in _OPEN_PATHS:
            return None
        if self._api_key:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.encode("latin-1"), self._api_key.encode()):
                return refusal(401, "send the API key as: Authorization: Bearer KEY")
        elif self._local_only and _is_domain(headers.get("host", "")):
            # A web page can point its own domain at 127.0.0.1, and so reach a server that trusts this machine.
            return refusal(403, "without an API key, this server answers only as localhost or by its address")
        if int(headers.get("content-length", 0)) > self._max_body:
            return refusal(413, self._too_large)
        if headers.get("content-encoding", "identity") != "identity":
            return refusal(415, "compressed requests are not supported")
        return None


def _is_domain(host: str) -> bool:
    name = host.rpartition(":")[0] or host
    try:
        ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return "." in name
    return False
