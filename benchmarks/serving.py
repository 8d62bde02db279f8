"""The server on loopback: what batching gains, what a lone client pays, and a soak with bad requests mixed in.

    python benchmarks/serving.py [--clients 32] [--rounds 5] [--soak 100000]

The model is the paper-size DCC-ECNN in FP32. Clients send one binary tensor at a time, and share the machine with
the server. The two servers take turns, so that a noisy machine slows them alike. Linux only.
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from paper_models import paper_bundle

from edgeproof.runtime import load
from edgeproof.runtime.images import to_batch


@dataclass(frozen=True)
class Server:
    pid: int
    port: int

    @property
    def megabytes(self) -> float:
        return int(Path(f"/proc/{self.pid}/status").read_text().partition("VmRSS:")[2].split()[0]) / 1024


@contextmanager
def serving(bundle: Path, *options: str) -> Iterator[Server]:
    command = [sys.executable, "-m", "edgeproof.cli", "serve", bundle, "--port", "0", "--backend", "cpu", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if line.startswith("Serving"))
            yield Server(process.pid, int(line.rpartition(":")[2]))
        finally:
            process.terminate()
            print(process.stderr.read(), end="")


def message(image: np.ndarray, *, length: int | None = None) -> bytes:
    tensor = {
        "name": "images",
        "datatype": "FP32",
        "shape": [1, *image.shape],
        "parameters": {"binary_data_size": image.nbytes},
    }
    header = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    head = (
        "POST /v2/models/bundle/infer HTTP/1.1\r\nHost: localhost\r\n"
        f"Inference-Header-Content-Length: {len(header)}\r\n"
        f"Content-Length: {length or len(header) + image.nbytes}\r\n\r\n"
    )
    return head.encode() + header + image.tobytes()


async def exchange(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, request: bytes) -> tuple[int, bytes]:
    writer.write(request)
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    return int(head.split()[1]), await reader.readexactly(int(head.partition(b"\ncontent-length:")[2].split()[0]))


async def timings(server: Server, request: bytes, clients: int, seconds: float) -> list[float]:
    """Each request's milliseconds."""
    end, found = time.perf_counter() + seconds, []

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        while (start := time.perf_counter()) < end:
            status, _ = await exchange(reader, writer, request)
            assert status == 200
            found.append(1000 * (time.perf_counter() - start))
        writer.close()

    await asyncio.gather(*(client() for _ in range(clients)))
    return found


async def soak(server: Server, images: np.ndarray, expected: np.ndarray, clients: int, total: int) -> None:
    numbers, outcomes, memory = iter(range(total)), Counter(), []
    requests, rng = list(map(message, images)), np.random.default_rng(0)

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        for number in numbers:
            if number % (total // 10) == 0:
                memory.append(round(server.megabytes))
            row = rng.integers(len(images))
            kind = rng.choice(["good", "malformed", "NaN", "oversized", "dropped"], p=[0.8, 0.08, 0.02, 0.05, 0.05])
            if kind == "dropped":  # Halfway through its body, or while it waits for its answer.
                writer.write(requests[row][: rng.choice([5000, None])])
                outcomes["dropped"] += 1
            else:
                spoilt = {
                    "malformed": lambda sent=requests[row]: sent.replace(b"FP32", rng.bytes(4), 1),
                    "NaN": lambda image=images[row]: message(image * np.nan),
                    "oversized": lambda image=images[row]: message(image, length=2**40),
                }
                status, body = await exchange(reader, writer, spoilt[kind]() if kind in spoilt else requests[row])
                wrong = status == 200 and not np.allclose(np.frombuffer(body[-40:], "<f4"), expected[row], atol=1e-4)
                outcomes[f"{kind} {'WRONG' if wrong else status}"] += 1
            if kind in ("dropped", "oversized"):
                writer.close()
                reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        writer.close()

    await asyncio.gather(*(client() for _ in range(clients)))
    print(f"soak: {dict(sorted(outcomes.items()))}\nresident MB at each tenth: {[*memory, round(server.megabytes)]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--soak", type=int, default=100_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        _, bundle, pixels = paper_bundle("dcc-ecnn", Path(folder))
        engine, images = load(bundle, backend="cpu").engine, to_batch(pixels)
        request, ratios, overheads = message(images[0]), [], []
        print(engine.runs_on)
        with serving(bundle) as batching, serving(bundle, "--max-batch", "1") as plain:
            for _ in range(options.rounds):
                rates = [
                    len(asyncio.run(timings(server, request, options.clients, 3))) / 3 for server in (batching, plain)
                ]
                lone = statistics.median(asyncio.run(timings(batching, request, 1, 1)))
                alone = statistics.median(engine.latency_ms(images[:1]) for _ in range(300))
                print(
                    f"{rates[0]:.0f}/s batched, {rates[1]:.0f}/s not; lone client {lone:.2f} ms, engine {alone:.2f} ms"
                )
                ratios.append(rates[0] / rates[1])
                overheads.append(lone - alone)
            print(f"median gain {statistics.median(ratios):.2f} times, overhead {statistics.median(overheads):.2f} ms")
            if options.soak:
                asyncio.run(soak(batching, images, engine.run(images), options.clients, options.soak))


if __name__ == "__main__":
    main()
