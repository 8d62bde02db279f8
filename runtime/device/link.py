"""The workstation's end of a link: starting the worker, asking it, and saying why the link failed."""

import os
import shlex
import subprocess
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Any

from ..errors import InputError, LinkError, RequirementError, describe
from ..progress import Remark
from .channel import PROTOCOL, Arrays, Channel, pack, unpack

_START_SECONDS, _SILENT_SECONDS, _EXIT_SECONDS = 120, 45, 5
_SLOW_SECONDS = 10
_NOT_FOUND, _KILLED = 127, (-9, 137)
_UPGRADE = "install this release of edgeproof on both machines"


class Link:
    def __init__(self, command: str, remark: Remark) -> None:
        """Run `edgeproof worker` behind `command`, which no shell of this machine reads."""
        self.remark, self._failure, self._has_answered = remark, None, False
        try:
            words = shlex.split(command.replace("\\", "\\\\") if os.name == "nt" else command)
        except ValueError as error:
            raise InputError(f"--on is not a command: {str(error).lower()}") from None
        if not words:
            raise InputError("--on is empty: give the command that reaches the device, as in --on 'ssh jetson'")
        try:
            pipes: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            self._process = process = subprocess.Popen[bytes]([*words, "edgeproof", "worker"], **pipes)
        except OSError as error:
            raise LinkError(f"--on cannot run {words[0]}: {error.strerror}") from error
        assert process.stdin and process.stdout and process.stderr
        self._channel, self._complaints = Channel(process.stdout, process.stdin), deque[bytes](maxlen=20)
        self._listener = threading.Thread(target=self._listen, args=[process.stderr], daemon=True)
        self._listener.start()

    def greet(self) -> None:
        """Wait for the worker to start, and make sure that it speaks this protocol."""
        try:
            while (protocol := self._channel.poll(_START_SECONDS)) is None:
                pass
        except TimeoutError:
            raise self._failed(f"no worker answered within {_START_SECONDS} seconds{self._last_words()}") from None
        except EOFError:
            raise self._failed(self._why_it_did_not_start()) from None
        if protocol != str(PROTOCOL).encode():
            age = "a newer" if protocol.isdigit() and int(protocol) > PROTOCOL else "an older"
            raise self._failed(f"it has {age} edgeproof: {_UPGRADE}")

    def ask(self, doing: str, fields: Mapping[str, Any], arrays: Arrays | None = None) -> tuple[dict[str, Any], Arrays]:
        """Send a request, and wait for its answer for as long as the worker shows signs of life.

        `doing` says what the device is asked to do, as in "load a file".
        """
        if self._failure:
            raise self._failure
        self._channel.send(pack(fields, arrays))
        slow: float | None = time.monotonic() + _SLOW_SECONDS
        try:
            while (message := self._channel.poll(_SILENT_SECONDS)) is None:
                if slow and time.monotonic() > slow and fields["request"] == "load":
                    self.remark(f"Waiting for the device to {doing}. Building an engine can take minutes.")
                    slow = None
        except TimeoutError:
            raise self._failed(f"the link has been silent for {_SILENT_SECONDS} seconds") from None
        except EOFError:
            raise self._failed(self._why_it_ended()) from None
        try:
            answer, found = unpack(message)
        except Exception as error:  # The readers' errors share no base class of their own.
            raise self._failed(f"something else wrote into the worker's output ({describe(error)})") from error
        self._has_answered = True
        if "error" in answer:
            raise RequirementError(f"the device could not {doing}: {answer['error']}")
        return answer, found

    def close(self) -> int:
        """End the worker's input, on which it stops its engines and exits. Stop a command that does not end."""
        for stop in (self._channel.close, self._process.terminate, self._process.kill):
            stop()
            with suppress(subprocess.TimeoutExpired):
                return self._process.wait(_EXIT_SECONDS)
        return self._process.wait()

    def _listen(self, errors: IO[bytes]) -> None:
        with errors:
            self._complaints.extend(errors)

    def _failed(self, cause: str) -> LinkError:
        self._failure = LinkError(f"cannot use the device: {cause}")
        return self._failure

    def _why_it_did_not_start(self) -> str:
        code, words = self.close(), self._last_words()
        if any(b"No such command" in line for line in list(self._complaints)):
            return f"it has an older edgeproof, with no worker: {_UPGRADE}"
        if code == _NOT_FOUND or "executable file not found" in words:
            return (
                "edgeproof is not installed there, or is not on that command's PATH; for a virtual environment, end "
                f"--on with `env PATH=/its/folder/bin`{words}"
            )
        return f"the command ended with {code} before a worker answered{words}"

    def _why_it_ended(self) -> str:
        if (code := self.close()) in _KILLED:
            return "the worker was killed, most likely for lack of memory"
        if code == 0 and not self._has_answered:
            return "the command does not pass its standard input on, as `docker exec` does only with -i"
        return f"the link dropped{self._last_words()}"

    def _last_words(self) -> str:
        if self._process.poll() is not None:
            self._listener.join(1)
        lines = [self._channel.stray, *(line.decode(errors="replace").strip() for line in list(self._complaints))]
        return next((f" ({line[:200]})" for line in reversed(lines) if line), "")
