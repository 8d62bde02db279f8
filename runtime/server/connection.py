"""A timeout for connections that say nothing, which would otherwise use up the server's limit."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

IDLE_SECONDS = 10


class Connection(H11Protocol):
    """A connection that closes when idle. Uvicorn's times out only after an answer, never while it awaits headers."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _watch(self) -> None:
        idle = self.cycle is None or self.cycle.response_complete
        self._timer = self.loop.call_later(IDLE_SECONDS, self._check, self.cycle, idle)

    def _check(self, request: object, was_idle: bool) -> None:
        if was_idle and self.cycle is request:
            self.transport.close()
        else:
            self._watch()
