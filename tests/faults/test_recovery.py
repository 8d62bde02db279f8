"""The next command clears up after a kill, and leaves a running command alone."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from edgeproof.runtime import Bundle, InputError
from edgeproof.runtime.atomic import exclusive, replacing, write_file, write_folder

V1 = Path(__file__).parent.parent / "formats/v1"
EXPORT = ("export", V1 / "model.safetensors", "--out", "bundle", "--precision", "fp32")
PRELUDE = """
import os, signal, sys
from pathlib import Path
from edgeproof.runtime.atomic import *
path, die = Path(sys.argv[1]), lambda *_: os.kill(os.getpid(), signal.SIGKILL)
"""
IN_A_FILE = "os.fsync = die; write_file(path, b'{')"
BETWEEN_THE_RENAMES = """
rename = Path.rename
Path.rename = lambda old, new: die() if new == path else rename(old, new)
write_folder(path, {"new": b""})
"""


def kill(program, path):
    assert subprocess.run([sys.executable, "-c", PRELUDE + program, path], check=False).returncode == -signal.SIGKILL


def hidden(folder):
    return sorted(folder.rglob(".*"))


@pytest.fixture
def bundle(tmp_path):
    return Path(shutil.copytree(V1 / "bundle", tmp_path / "bundle"))


def test_force_replaces_a_bundle_with_a_half_written_verdict(bundle, cli, tmp_path):
    kill(IN_A_FILE, bundle / "audits/fp32-0123.json")
    assert hidden(bundle)
    assert (cli(*EXPORT, "--force")[0], hidden(tmp_path)) == (0, [])


def test_the_next_write_deletes_what_a_kill_left_and_nothing_else(tmp_path):
    kill(IN_A_FILE, tmp_path / "killed")
    (tmp_path / ".mine.partial").touch()
    (tmp_path / ".next.mine.previous").mkdir()
    with replacing(tmp_path / "running") as file:
        write_folder(tmp_path / "next", {})
        file.write(b"whole")
    assert (tmp_path / "running").read_bytes() == b"whole"
    assert hidden(tmp_path) == [tmp_path / ".mine.partial", tmp_path / ".next.mine.previous"]


def test_force_leaves_a_bundle_that_is_being_written_to(bundle, cli):
    with replacing(bundle / "audits/fp32-0123.json"):
        code, _, error = cli(*EXPORT, "--force")
    assert (code, "another command is writing" in error) == (2, True)
    assert (bundle / "audits/fp32-0123.json").exists()


def test_a_bundle_is_put_back_after_a_kill_between_the_renames(bundle, cli, tmp_path):
    kill(BETWEEN_THE_RENAMES, bundle)
    assert not bundle.exists()
    assert Bundle.open(bundle).read_graph("fp32") == (V1 / "bundle/fp32.onnx").read_bytes()
    kill(BETWEEN_THE_RENAMES, bundle)
    assert "--force" in cli(*EXPORT)[2]
    assert (cli(*EXPORT, "--force")[0], hidden(tmp_path)) == (0, [])


def test_a_bundle_is_not_put_back_under_another_long_name(bundle):
    ours, other = (bundle.with_name("x" * 200 + end) for end in "ab")
    kill(BETWEEN_THE_RENAMES, bundle.rename(ours))
    with pytest.raises(InputError, match="no such bundle"):
        Bundle.open(other)
    Bundle.open(ours)


def test_a_second_run_says_once_that_it_waits_and_goes_on_when_the_first_is_killed(tmp_path):
    folder, said = tmp_path / "new/report", []
    program = PRELUDE + "with exclusive(path, die):\n    print(flush=True); input()"
    command = [sys.executable, "-c", program, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        with exclusive(folder, lambda: said.append(threading.Timer(0.2, first.kill).start())):
            assert (len(said), first.wait(10)) == (1, -signal.SIGKILL)
    with exclusive(folder, lambda: pytest.fail("nobody holds it")):
        pass
    assert list(folder.iterdir()) == []


def test_only_one_of_many_is_inside_at_a_time(tmp_path):
    def enter(_):
        with exclusive(tmp_path, lambda: None):
            (tmp_path / "inside").mkdir()
            time.sleep(0.002)
            (tmp_path / "inside").rmdir()

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(enter, range(60)))
    assert list(tmp_path.iterdir()) == []


def full(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("write", [lambda path: write_file(path, b""), lambda path: write_folder(path, {"a": b""})])
def test_a_full_disk_names_the_destination(tmp_path, monkeypatch, write):
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space") as raised:
        write(tmp_path / "result")
    assert (raised.value.filename, list(tmp_path.iterdir())) == (str(tmp_path / "result"), [])


def test_no_room_for_the_decoded_training_images_names_their_folder(cli, few, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    error = cli("train", "cnn", "--data", few, "--out", "model", "--size", 16)[2]
    assert error == f"error: {tmp_path}: No space left on device\n"
