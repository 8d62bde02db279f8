"""Under torchrun, an audit is shared between processes and gives the figures of a single run."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest

from edgeproof.audit import processes

LAUNCHER = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend", "c10d"]
LAUNCHER += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1", "--nproc-per-node"]

# Each process notes the chunks that it measures, and how each audit ends.
PROGRAM = """
import json, os, pathlib, sys
from edgeproof.audit import audit, run as auditing, torchrun_processes
from edgeproof.audit.attacks import efforts, suite
from edgeproof.runtime import InputError

rank, bundle, measure, seen = os.environ["RANK"], sys.argv[1], auditing.measure, {}
auditing.chunk_size = lambda shape: 6
suite.WORKAROUND = efforts.AttackPlan("workaround", efforts.pgd, (efforts.Round(3),), square_queries=5)

def noted(job):
    chunks.append([int(job.chunk.indices[0]), job.models[0].masked])
    if len(chunks) == stop_at:
        raise InputError("stopped")
    return measure(job)

def run(name, **changes):
    global chunks
    chunks, given = [], {"data": "fashion-mnist-sample", "eps": 0.03, "samples": 27, "effort": "quick"} | changes
    try:
        outcome = audit(bundle, variants=["fp32"], out=f"{name}-{rank}", processes=group, **given).verdict
    except InputError as error:
        outcome = str(error)
    seen[name] = outcome, chunks

auditing.measure, stop_at = noted, 0
with torchrun_processes() as group:
    run("plain")
    if group.size > 1:
        stop_at = 2 * (rank == "1")
        run("resumed")
        stop_at, seen["stopped"] = 0, seen["resumed"]
        run("resumed")
        run("other terms", eps=0.03 + int(rank) / 100)
        run("other images", data=f"{rank}.npz")
        run("missing", data=f"{2 * int(rank)}.npz")
    auditing.signs_shown = lambda name, signs: ["the first chunk makes every model suspect"]
    run("suspect")
pathlib.Path(f"{rank}.json").write_text(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def runs(bundles, sample, tmp_path_factory):
    """By the number of processes: their folder, and what each of them saw."""
    found = {}
    for count in (1, 2):
        folder = tmp_path_factory.mktemp("processes")
        (folder / "program.py").write_text(PROGRAM)
        for n in range(2):
            np.savez(folder / f"{n}.npz", images=sample.test.items[n : n + 60], labels=sample.test.labels[n : n + 60])
        bundle = shutil.copytree(bundles["apode"], folder / "bundle")
        command = [*LAUNCHER, str(count), "program.py", bundle]
        subprocess.run(command, check=True, cwd=folder, env=os.environ | {"OMP_NUM_THREADS": "1"}, timeout=600)
        found[count] = folder, [json.loads((folder / f"{rank}.json").read_text()) for rank in range(count)]
    return found


def evidence(folder):
    with np.load(folder / "evidence.npz") as arrays:
        result = json.loads(str(arrays["audit"]))
        figures = [
            {k: v for k, v in row.items() if "latency_ms" not in k}
            for row in (result["reference"], *result["candidates"])
        ]
        return {name: arrays[name] for name in arrays if name != "audit"}, figures


@pytest.mark.parametrize(("shared", "single"), [("plain", "plain"), ("suspect", "suspect"), ("resumed", "plain")])
def test_two_processes_give_the_very_evidence_of_one(runs, shared, single):
    (one, (alone,)), (two, both) = runs[1], runs[2]
    np.testing.assert_equal(evidence(two / f"{shared}-0"), evidence(one / f"{single}-0"))
    assert [each[shared][0] for each in both] == [alone[single][0]] * 2
    assert not (two / f"{shared}-1").exists()


def test_they_take_the_chunks_in_turns(runs):
    chunks = runs[1][1][0]["plain"][1]
    assert len(chunks) == 5
    assert [each["plain"][1] for each in runs[2][1]] == [chunks[0::2], chunks[1::2]]


def test_a_chunk_that_began_before_its_model_fell_under_suspicion_is_measured_again(runs):
    first, second = (each["suspect"][1] for each in runs[2][1])
    assert (second[0], first[1]) == ([first[1][0], False], [second[0][0], True])


def test_an_error_in_one_stops_both_and_the_finished_chunks_are_kept(runs):
    for each in runs[2][1]:
        assert each["stopped"][0] == "stopped"
        assert each["resumed"][1] == each["plain"][1][1:]
        assert "2.npz: no such file" in each["missing"][0]


def test_processes_that_differ_are_refused(runs):
    for each in runs[2][1]:
        assert "the same files, engines and options" in each["other terms"][0]
        assert each["other images"] == [
            "the processes do not all have the same images, so they cannot share one audit",
            [],
        ]


def test_the_command_prints_once_and_does_not_exit_with_0_without_a_pass(copy_bundle, tmp_path):
    command = [
        "audit",
        copy_bundle("dcc-ecnn"),
        "--data",
        "fashion-mnist-sample",
        "--checks",
        "clean",
        "--samples",
        "9",
    ]
    done = subprocess.run(
        [*LAUNCHER, "2", "-m", "edgeproof.cli", *command, "--json"], check=False, capture_output=True, cwd=tmp_path
    )
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (1, "inconclusive")
    assert len(list(tmp_path.glob("edgeproof-audits/*/audit.json"))) == 1


@pytest.mark.parametrize(("visible", "rank", "own"), [("", "1", "1"), ("4,GPU-b,7", "1", "GPU-b"), ("4,5,7", "5", "7")])
def test_each_process_sees_one_gpu(monkeypatch, visible, rank, own):
    for name, value in {"TORCHELASTIC_RUN_ID": "x", "CUDA_VISIBLE_DEVICES": visible, "LOCAL_RANK": rank}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(processes.torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(processes, "assemble", nullcontext)
    with processes.torchrun_processes():
        assert os.environ["CUDA_VISIBLE_DEVICES"] == own
