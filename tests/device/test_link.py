"""The link to a worker, and each way in which it can fail."""

import io
import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from devices import ANOTHER_PROCESSOR, before_each, device, program
from hypothesis import given
from hypothesis import strategies as st

from edgeproof.runtime import Bundle, LinkError, RequirementError
from edgeproof.runtime.device import backends, connected, link
from edgeproof.runtime.device.channel import Channel, pack, unpack
from edgeproof.runtime.device.host import Host
from edgeproof.runtime.doctor import _tiny_graph
from edgeproof.runtime.engines import CpuEngine
from edgeproof.runtime.images import to_batch

PIXELS = np.float32([[[[0.25, 0.75]]]])
FAST_BEAT = "from edgeproof.runtime.device import channel; channel._BEAT_SECONDS = 0.1"


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("EDGEPROOF_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def sent(monkeypatch):
    """The size of each file that is sent."""
    sizes, ask = [], link.Link.ask

    def counted(self, doing, fields, arrays=None):
        sizes.extend([arrays["sent"].size] if arrays and "sent" in arrays else [])
        return ask(self, doing, fields, arrays)

    monkeypatch.setattr(link.Link, "ask", counted)
    return sizes


def has_ended(pid_file):
    for _ in range(100):
        status = Path(f"/proc/{pid_file.read_text()}/status")
        if not status.exists() or "zombie" in status.read_text():
            return True
        time.sleep(0.05)
    return False


def test_a_device_gives_the_very_logits_of_a_local_engine(bundles, sample, monkeypatch):
    monkeypatch.setattr(backends, "_REQUEST_BYTES", 1)
    bundle, clean = Bundle.open(bundles["apode"]), to_batch(sample.test.items[:150])
    paths = np.random.default_rng(0).integers(0, 2, (150, 4))
    with connected(device(ANOTHER_PROCESSOR)) as machine:
        far, near = (bundle.open_engine("reference", each) for each in (machine.backends["cpu"], CpuEngine))
        for images in (clean, clean[:0], np.concatenate([clean[:1], clean[1:] * 0.999])):
            np.testing.assert_array_equal(far.run(images, paths[0]), near.run(images, paths[0]))
        np.testing.assert_array_equal(far.run_each(clean, paths), near.run_each(clean, paths))
        assert (far.runs_on.processor, machine.usual) == ("a device", "cpu")


def test_doctor_and_bench_report_the_device_through_a_banner_and_a_chatty_engine(cli, bundles):
    banner = "print('Welcome!\\n' * 50, end='Last login: \\xe9', flush=True)"
    slow_clock = "cpu.CpuEngine.latency_ms = lambda *_: print('chatter', flush=True) or 123.0"
    on = device(banner, ANOTHER_PROCESSOR, slow_clock, "sys.modules['openvino'] = None")
    code, out, _ = cli("doctor", "--on", on, "--json")
    found = {row["backend"]: row["engine"]["processor"] if row["works"] else row["problem"] for row in json.loads(out)}
    assert (code, found["cpu"], "not installed" in found["openvino"]) == (0, "a device", True)
    code, out, _ = cli("bench", bundles["dcc-ecnn"], "--on", on, "--seconds", "0.01", "--batch", "1", "--json")
    assert {(row["variant"], row["p50_ms"]) for row in json.loads(out)["timings"]} == {
        (name, 123) for name in ("reference", "fp32", "int8-cpu")
    }


def test_each_file_is_sent_once_even_by_a_later_command(sent, tmp_path):
    for _ in range(2):
        with connected(device()) as machine:
            assert [machine.backends["cpu"](_tiny_graph()).run(PIXELS).tolist() for _ in range(2)] == [
                [[0.25, 0.75]]
            ] * 2
    assert sent == [len(_tiny_graph())]


def test_the_files_that_were_used_longest_ago_make_room(sent, tmp_path):
    first, second, third = (_tiny_graph().replace(b"\x12\x01g", b"\x12\x01" + name) for name in (b"a", b"b", b"c"))
    room = f"from edgeproof.runtime.device import host; host._KEPT_BYTES = {2 * (len(first) + 32)}"
    with connected(device(room)) as machine:
        for graph in (first, second, first, third, first):
            machine.backends["cpu"](graph)
    assert (len(sent), len(list(tmp_path.glob("cache/received/*")))) == (3, 2)


def test_a_full_disk_is_said_once_and_stops_nothing(sent, tmp_path):
    full = "import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_IGN); resource.setrlimit(1, (0, 0))"
    with connected(device(full), (lines := []).append) as machine:
        assert [machine.backends["cpu"](_tiny_graph()).run(PIXELS).tolist() for _ in range(2)] == [[[0.25, 0.75]]] * 2
    assert (len(lines), "ran out of disk" in lines[0], list(tmp_path.glob("cache/received/*"))) == (1, True, [])


@pytest.mark.parametrize(
    ("death", "cause"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "ran out of memory"),
        ("raise MemoryError", "ran out of memory"),
        ("os.kill(os.getpid(), signal.SIGSEGV)", r"crashed \(Segmentation fault"),
    ],
)
def test_an_engine_that_dies_is_named_and_the_others_come_back(death, cause):
    with connected(device(before_each("load", f"if fields['options']['threads']: {death}"))) as machine:
        earlier = machine.backends["cpu"](_tiny_graph())
        with pytest.raises(RequirementError, match=f"could not load a file of 0 kB on cpu: .*{cause}"):
            machine.backends["cpu"](_tiny_graph(), threads=1)
        assert earlier.run(PIXELS).tolist() == [[0.25, 0.75]]


def test_a_long_build_is_waited_for_even_if_it_holds_the_interpreter(monkeypatch):
    monkeypatch.setattr(link, "_SILENT_SECONDS", 1)
    monkeypatch.setattr(link, "_SLOW_SECONDS", 0.5)
    build = before_each("load", "import ctypes; 'sent' in arrays and ctypes.PyDLL(None).sleep(2)")
    with connected(device(FAST_BEAT, build), (lines := []).append) as machine:
        assert machine.backends["cpu"](_tiny_graph()).classes == 2
    assert (len(lines), "can take minutes" in lines[0]) == (1, True)


def test_a_link_that_falls_silent_is_given_up_and_stays_so(monkeypatch):
    monkeypatch.setattr(link, "_SILENT_SECONDS", 0.5)
    monkeypatch.setattr(link, "_EXIT_SECONDS", 0.1)
    with connected(device(before_each("load", "os.kill(os.getppid(), signal.SIGSTOP)"))) as machine:
        for _ in range(2):
            with pytest.raises(LinkError, match="has been silent"):
                machine.backends["cpu"](_tiny_graph())


@pytest.mark.skipif(sys.platform != "linux", reason="it looks for the process in /proc")
@pytest.mark.parametrize("end", ["its input closes", "its input falls silent", "it is killed"])
def test_nothing_is_left_running_even_in_the_middle_of_a_build(end, tmp_path):
    pid, hurry = tmp_path / "pid", "import edgeproof.runtime.device.worker as worker; worker._SILENT_SECONDS = 1"
    build = before_each("load", f"open({str(pid)!r}, 'w').write(str(os.getpid())); time.sleep(600)")
    command = [sys.executable, "-c", program(hurry * ("silent" in end), build), "edgeproof", "worker"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        request = pack({"request": "load"})
        worker.stdin.write(b"\0edgeproof %d\n%b" % (len(request), request))
        worker.stdin.flush()
        while not (pid.exists() and pid.read_text()):
            assert worker.poll() is None
            time.sleep(0.02)
        {"its input closes": worker.stdin.close, "it is killed": worker.kill}.get(end, lambda: None)()
        worker.wait(20)
    assert has_ended(pid)


def shell(script):
    return shlex.join(["sh", "-c", script, "sh"])


@pytest.mark.parametrize(
    ("on", "cause"),
    [
        ("", "--on is empty"),
        ("ssh 'jetson", "no closing quotation"),
        ("no-such-program jetson", "cannot run no-such-program"),
        ("env PATH=/nowhere", "edgeproof is not installed there"),
        (
            shell("echo 'ssh: connect to host jetson: No route' >&2; exit 255"),
            "ended with 255 before a worker answered (ssh:",
        ),
        (shell("echo \"error: No such command 'worker'.\" >&2; exit 2"), "an older edgeproof"),
        (shell(r"printf '\0edgeproof 3\n999'; cat >/dev/null"), "a newer edgeproof"),
        (shell(f"{device()} edgeproof worker </dev/null"), "only with -i"),
        (shell(r"printf '\0edgeproof 1\n1\0edgeproof 4\nmess'; cat >/dev/null"), "something else wrote"),
        (device(before_each("describe", "os.kill(os.getppid(), signal.SIGKILL)")), "lack of memory"),
        (device(before_each("run", "os.kill(os.getppid(), signal.SIGHUP)")), "the link dropped"),
        ("yes", "before a worker answered"),
    ],
    ids=range(12),
)
def test_a_device_that_cannot_be_used_gets_one_line(cli, on, cause):
    code, out, err = cli("doctor", "--on", on)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_a_worker_refuses_a_terminal():
    ours, theirs = os.openpty()
    done = subprocess.run([*shlex.split(device()), "edgeproof", "worker"], stdin=theirs, capture_output=True, text=True)
    os.close(ours), os.close(theirs)
    assert (done.returncode, "leave out any -t" in done.stderr) == (2, True)


def test_a_worker_takes_no_pickle_no_other_request_and_no_file_under_another_hash():
    np.savez(pickled := io.BytesIO(), fields=np.array([print], object))
    wrong = {"request": "load", "released": [], "handle": 0, "backend": "cpu", "digest": "0" * 64, "options": {}}
    messages = {
        pickled.getvalue(): "allow_pickle",
        pack({"request": "__init__", "released": []}): "__init__",
        pack(wrong, {"sent": np.frombuffer(_tiny_graph(), np.uint8)}): "not the one that was named",
    }
    for message, cause in messages.items():
        assert cause in unpack(Host().answer(message))[0]["error"]


@given(st.lists(st.tuples(st.binary(max_size=40), st.binary(max_size=40)), max_size=4))
def test_any_messages_arrive_whole_between_any_noise(frames):
    stream = b"".join(b"%b\0edgeproof %d\n%b" % (noise, len(message), message) for noise, message in frames)
    channel, found = Channel(io.BytesIO(stream), io.BytesIO()), []
    with pytest.raises(EOFError):
        while True:
            found += filter(None, [channel.poll(10)])
    channel.close()
    assert found == [message for _, message in frames if message]
