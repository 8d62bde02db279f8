"""What `--on` costs, over real SSH on loopback, beside the same work done locally. It needs OpenSSH's `sshd` and `ssh`.

    python benchmarks/devices.py ship MODEL DATA OUT [OPTION...]
    python benchmarks/devices.py audit BUNDLE DATA OUT [OPTION...]

`ship` compares the choice, the verdict and the time, and the reported latency with that of `bench` on the device.
`audit` adds 20 ms to each round trip. The options go to both commands.
"""

import json
import shlex
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any

ROUND_TRIP = 0.02
PROGRAMS = Path(sys.executable).parent


@contextmanager
def loopback_ssh(folder: Path) -> Iterator[str]:
    """Run an SSH server with keys of its own, and give the command for `--on`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    settings = f"ListenAddress=127.0.0.1:{port}", f"AuthorizedKeysFile={folder}/user.pub", "PasswordAuthentication=no"
    options = [f"-o{each}" for each in (*settings, "StrictModes=no", "PidFile=none", "UsePAM=no")]
    sshd = shutil.which("sshd") or "/usr/sbin/sshd"
    with subprocess.Popen([sshd, "-D", "-f", "/dev/null", "-h", folder / "host", *options]) as server:
        try:
            time.sleep(1)
            client = f"ssh -F none -p {port} -i {folder}/user -o UserKnownHostsFile={folder}/known 127.0.0.1"
            yield f"{client} env PATH={PROGRAMS} EDGEPROOF_CACHE={folder}/cache"
        finally:
            server.terminate()


def relay(command: list[str]) -> int:
    """Run a command, and hold back its input and its output by half a round trip each."""

    def delayed(source: IO[bytes], sink: IO[bytes]) -> None:
        pieces = SimpleQueue[tuple[float, bytes]]()

        def read() -> None:
            while piece := source.read(2**20):
                pieces.put((time.monotonic() + ROUND_TRIP / 2, piece))
            pieces.put((0, b""))

        threading.Thread(target=read, daemon=True).start()
        while (item := pieces.get())[1]:
            time.sleep(max(0, item[0] - time.monotonic()))
            sink.write(item[1])
        sink.close()

    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    threading.Thread(target=delayed, args=[open(0, "rb", 0), process.stdin], daemon=True).start()  # noqa: SIM115
    delayed(process.stdout, open(1, "wb", 0))  # noqa: SIM115
    return process.wait()


def timed(*command: object) -> tuple[Any, float]:
    start = time.perf_counter()
    done = subprocess.run([*map(str, command), "--json"], stdout=subprocess.PIPE, check=False)
    return json.loads(done.stdout), time.perf_counter() - start


def compare_ships(model: str, data: str, out: Path, options: list[str], ssh: str) -> None:
    seconds = []
    for name, on in (("local", []), ("ssh", ["--on", ssh])):
        places = "--out", out / name, "--report", out / f"{name}-report"
        result, taken = timed(PROGRAMS / "edgeproof", "ship", model, "--data", data, *places, *on, *options)
        variant, audited = result["variant"], result["audit"]["candidates"][0]
        only = "--variant", variant, "--backend", audited["engine"]["backend"], "--batch", 1, "--seconds", 3
        bench = timed(*shlex.split(ssh), "edgeproof", "bench", out / name, *only)[0]["timings"][0]["p50_ms"]
        searched = next(row["latency_ms"] for row in reversed(result["search"]["attempts"]) if row["name"] == variant)
        seconds.append(taken)
        print(
            f"{name}: {variant}, {result['verdict']}, {taken:.0f} s; one image takes {searched:.4f} ms by the search, "
            f"{audited['latency_ms']:.4f} by the audit and {bench:.4f} by bench",
            flush=True,
        )
    print(f"SSH takes {seconds[1] / seconds[0]:.2f} times as long")


def compare_audits(bundle: str, data: str, out: Path, options: list[str], ssh: str) -> None:
    seconds, far = [], f"{shlex.join([sys.executable, __file__, 'relay'])} {ssh}"
    for name, on in (("local", []), ("delayed", ["--on", far])):
        given = bundle, "--data", data, "--out", out / name, "--dry-run"
        result, taken = timed(PROGRAMS / "edgeproof", "audit", *given, *on, *options)
        seconds.append(taken)
        figures = [(row["name"], row["verdict"], row["scores"], list(row["after"])[-1]) for row in result["candidates"]]
        print(f"{name}: {taken:.0f} s, {figures}", flush=True)
    print(f"With {1000 * ROUND_TRIP:.0f} ms for a round trip, it takes {seconds[1] / seconds[0]:.2f} times as long")


def main() -> None:
    match sys.argv[1:]:
        case ["relay", *command]:
            sys.exit(relay(command))
        case [("ship" | "audit") as kind, model, data, out, *options]:
            (folder := Path(out).resolve()).mkdir(parents=True)
            with loopback_ssh(folder) as ssh:
                (compare_ships if kind == "ship" else compare_audits)(model, data, folder, options, ssh)
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
