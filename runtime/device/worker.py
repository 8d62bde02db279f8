"""`edgeproof worker`: the device's end of a link.

The engines run in a child process. This one only passes messages on, so it shows signs of life while an engine is being
built, can say why the child died, and can stop the child at any moment.
"""

import multiprocessing
import os
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from ..errors import InputError
from .channel import PROTOCOL, Channel, pack
from .host import Host

_SILENT_SECONDS = 120
_NO_MEMORY = 137
# A fork needs no program to be started, which an emulator could not do.
_PROCESSES: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")


def work() -> None:
    """Answer the requests on standard input until it ends or falls silent."""
    if os.isatty(0) or os.isatty(1):
        raise InputError("--on starts the worker, which needs plain pipes and no terminal: leave out any -t")
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not end up inside a message.
    child, channel = _Child(), Channel(incoming, outgoing)
    channel.send(str(PROTOCOL).encode())
    try:
        with suppress(EOFError, TimeoutError):
            while True:
                if request := channel.poll(_SILENT_SECONDS):
                    child = child if child.process.is_alive() else _Child()
                    threading.Thread(target=child.answer, args=[request, channel], daemon=True).start()
    finally:
        child.process.kill()
        child.process.join()


class _Child:
    def __init__(self) -> None:
        self._pipe, theirs = _PROCESSES.Pipe()
        self.process = _PROCESSES.Process(target=_serve, args=[theirs], daemon=True)
        self.process.start()
        theirs.close()

    def answer(self, request: bytes, channel: Channel) -> None:
        try:
            self._pipe.send_bytes(request)
            channel.send(self._pipe.recv_bytes())
        except (EOFError, OSError):
            self.process.join()
            channel.send(pack({"error": _cause_of_death(self.process.exitcode)}))


def _serve(pipe: Connection) -> None:
    def end_with_the_worker() -> None:
        _PROCESSES.parent_process().join()
        os._exit(0)

    threading.Thread(target=end_with_the_worker, daemon=True).start()
    host = Host()
    with suppress(MemoryError):
        while True:
            pipe.send_bytes(host.answer(pipe.recv_bytes()))
    os._exit(_NO_MEMORY)


def _cause_of_death(code: int) -> str:
    if code in (_NO_MEMORY, -9):
        return "it ran out of memory, or something else killed the engine"
    return f"the engine crashed ({signal.strsignal(-code) if code < 0 else f'exit code {code}'})"
