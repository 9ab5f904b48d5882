"""job.max_restarts: on real launchers, and the rules by themselves."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from unittest import mock

import pytest
from support.launchers import faulty_run, on_launchers
from support.plain import plan_for
from support.ranks import flags, launch, metrics, on_ranks
from support.runs import assert_same_tensors, curve, run, saving_run, steps_saved, tensors

from torchtitan_mini.config.load import config_from_flags
from torchtitan_mini.launch import restarts, watchdog
from torchtitan_mini.launch.failures import Failure, Kind
from torchtitan_mini.metrics.run_folder import RunFolder
from torchtitan_mini.runtime import heartbeat
from torchtitan_mini.runtime.inherited import ATTEMPT_VARIABLE, RestartState
from torchtitan_mini.utils.errors import UserError

HOST = socket.gethostname()


@pytest.fixture
def job(tmp_path, monkeypatch):
    return faulty_run(tmp_path, monkeypatch)


def first_failures(output):
    return "\n".join(re.findall("First failure: (.*)", output))


@pytest.mark.slow
def test_a_killed_rank_a_stopped_rank_and_each_node_killed_end_on_the_unbroken_curve(job, tmp_path):
    job |= {"training.steps": 12}
    # A slow machine may add restarts at so short a limit. What is asserted holds with those too.
    settings = job | {"job.max_restarts": 9, "comm.train_timeout_seconds": 4}
    faults = {"FAULTS": "freeze@6 kill-node@10"}, {"FAULTS": "die@4 kill-node@8"}
    statuses, outputs = on_launchers(settings, *faults, come_back=True)
    assert statuses == [0, 0], outputs
    for node, output in enumerate(outputs):
        assert f"rank 1 on {HOST} was killed by SIGKILL in step 4" in first_failures(output), output
        assert f"rank 0 on {HOST} hung in step 6" in first_failures(output), output
        assert f"node {1 - node} on {HOST} has gone" in first_failures(output), output
    assert {"2", "4", "6", "8"} <= set(re.findall(r"Resuming from step (\d+)", outputs[0]))

    unbroken = job | {"job.dump_folder": tmp_path / "unbroken"}
    run(unbroken, ranks=2)
    assert curve(job) == curve(unbroken) and len(curve(job)) == 12
    assert_same_tensors(tensors(job, 12), tensors(unbroken, 12))
    # Node 0 came back knowing nothing, and has the count from node 1.
    last = metrics(job["job.dump_folder"])[-1]
    assert last["restarts"] >= 4
    assert re.search(rf"Goodput: .* and {last['restarts']} restarts\n.*\n.*Training completed", outputs[0])


@pytest.mark.slow
def test_a_branch_of_one_rank_outlives_a_stuck_save_and_stops_when_a_later_phase_keeps_failing(job, tmp_path):
    # The trunk has no job.max_restarts, so the key may change on a resume.
    trunk = job | {"job.dump_folder": tmp_path / "trunk", "training.steps": 2}
    run(trunk)
    job |= {"checkpoint.initial_load_path": tmp_path / "trunk", "checkpoint.initial_load_model_only": False}
    job |= {"training.steps": 10, "checkpoint.async_mode": "async", "job.check_memory": False}
    job |= {"phases": '[{name = "late", start_step = 7, optimizer = {lr = 0.001}}]'}
    settings = job | {"job.max_restarts": 9, "comm.init_timeout_seconds": 8}
    done = launch(settings, tmp_path, FAULTS="stall-saves@5 device-fails@8 device-fails@8 device-fails@8")
    assert done.returncode == 1, done.stderr
    hang, *errors = first_failures(done.stderr).splitlines()
    assert hang.startswith(f"rank 0 on {HOST} hung in the save of step 6")
    assert errors == [f"rank 0 on {HOST} failed in step 8: AcceleratorError: an illegal memory access"] * 3
    assert done.stderr.endswith("The job is not restarted: it has failed in step 8 3 times in a row\n")
    assert re.findall(r"(Branching|Resuming) from step (\d+)", done.stdout) == [
        ("Branching", "2"),
        ("Resuming", "4"),
        *[("Resuming", "6")] * 3,
    ]
    assert steps_saved(job) == [4, 6] and curve(job, "step") == [3, 4, 5, 6, 7]


@pytest.mark.slow
def test_a_diverged_run_is_restarted_on_no_node(job):
    job |= {"job.max_restarts": 2, "optimizer.lr": 1e30, "training.max_skipped_steps": 1, "checkpoint.interval": 100}
    statuses, outputs = on_launchers(job, {}, {})
    assert statuses == [1, 1]
    for output in outputs:
        assert "not finite (training.max_skipped_steps)" in first_failures(output), output
        assert output.endswith("not restarted: a restart would not fix that\n") and "Restart 1" not in output


def test_the_key_is_refused_where_it_cannot_work(tmp_path):
    settings = saving_run(tmp_path) | {"job.max_restarts": 1}
    with pytest.raises(UserError, match=r"job\.max_restarts: nothing would restart these ranks"):
        restarts.require_restartable(plan_for(settings).config, has_launcher=False)
    with pytest.raises(UserError, match=r"job\.max_restarts: needs checkpoint\.enable"):
        plan_for(settings | {"checkpoint.enable": False})
    _, problems = config_from_flags(flags({"phases": '[{name = "late", start_step = 3, job = {max_restarts = 1}}]'}))
    assert [(problem.phase, problem.key) for problem in problems] == [("late", "job.max_restarts")]


def test_the_restarts_run_out_and_only_failures_in_a_row_at_one_place_count(monkeypatch, capsys):
    monkeypatch.setenv(ATTEMPT_VARIABLE, "{}")
    monkeypatch.setattr(restarts, "start_again", lambda *_: sys.exit())
    for place in ["in step 5", "in step 5", "in step 6", "in step 5", "", "", ""]:
        with pytest.raises(SystemExit):
            restarts.restart_after(Failure(Kind.CRASH, 0, "", place), max_restarts=7)
    restarts.restart_after(Failure(Kind.CRASH, 0, "", "in step 9"), max_restarts=7)
    assert capsys.readouterr().err.endswith("job.max_restarts is 7, and that is used up\n")
    assert RestartState.present().restarts == 7


def test_a_run_that_is_restarting_has_not_failed_unless_its_ranks_stay_away(tmp_path, monkeypatch):
    monkeypatch.setenv(ATTEMPT_VARIABLE, "{}")
    monkeypatch.setattr(restarts, "start_again", lambda *_: sys.exit())
    folder = RunFolder(tmp_path)
    folder.write_summary({"status": "failed", "reason": "RuntimeError", "loss": 3.0})
    crash = Failure(Kind.CRASH, 0, "rank 1 was killed")
    with pytest.raises(SystemExit):
        restarts.restart_after(crash, max_restarts=1, folder=folder)
    assert folder.summary()["status"] == "running"

    os.utime(folder.summary_file, (0, 0))
    assert folder.summary()["status"] == "failed" and crash.what in folder.summary()["reason"]
    folder.record_failure("rank 0 was killed")
    restarts.restart_after(crash, max_restarts=1, folder=folder)
    assert folder.summary() == {"status": "failed", "reason": "rank 0 was killed", "loss": 3.0}


@pytest.mark.slow
def test_the_watchdog_allows_each_place_its_limit_and_does_not_count_its_own_sleep(tmp_path, monkeypatch):
    now = 0
    monkeypatch.setattr(watchdog, "time", mock.Mock(monotonic=lambda: now, time=lambda: now))
    dog, hangs = watchdog.Watchdog(tmp_path, starting_limit=300), {}
    dog.find_hang([1, 2, 3])
    now += 10_000
    for second in range(400):
        (tmp_path / "1").write_text(json.dumps([8, second, "in step 2", 100]))
        (tmp_path / "2").write_text(json.dumps([9, 0, "in step 2", 100]))
        if hang := dog.find_hang({1, 2, 3} - hangs.keys()):
            hangs[2 if "rank 9" in hang.what else 3] = second, hang.what
        now += 1
    assert hangs == {
        2: (106, f"rank 9 on {HOST} hung in step 2: it had no heartbeat for 106 s"),
        3: (305, f"a rank on {HOST} hung before the first step: it had no heartbeat for 306 s"),
    }


def beats_in_each_state(folder):
    """Whether the heart goes on beating. A state lasts until that is clear, however slow the machine is."""
    heartbeat.BEAT_SECONDS, heartbeat.BUSY_SHARE = 0.1, 0.05
    heart, file, is_clear = heartbeat.Heartbeat(), folder / str(os.getpid()), threading.Event()
    heart.start(folder, rank=0)

    def observe(name):
        first = last = heartbeat.read_beat(file).number
        quiet = 0
        while last < first + 12 and quiet < 8:
            time.sleep(0.25)
            last, before = heartbeat.read_beat(file).number, last
            quiet = quiet + 1 if last == before else 0
        found[name] = quiet == 0
        is_clear.set()

    def spin():
        while not is_clear.is_set():
            pass

    def trickle():
        while not is_clear.wait(0.05):
            pass

    def in_thread(work, daemon):
        (thread := threading.Thread(target=work, daemon=daemon)).start()
        thread.join()

    def in_child():
        with ExitStack() as stack:
            stack.callback(subprocess.Popen(["bash", "-c", "while :; do :; done"]).kill)
            is_clear.wait()

    states = {
        "blocked": is_clear.wait,
        "waiting for others": heart.waiting()(is_clear.wait),
        "computing": spin,
        "computing in another thread": lambda: in_thread(spin, daemon=True),
        "compiling in a child": in_child,
        "saving slowly": lambda: in_thread(trickle, daemon=False),
        "blocked beside a library's idle thread": lambda: in_thread(trickle, daemon=True),
        "spinning in a step that is overdue": lambda: (heart.enter("in step 2", 1, max_busy_seconds=0), spin()),
    }
    found = {}
    for name, state in states.items():
        is_clear.clear()
        threading.Thread(target=observe, args=[name], daemon=True).start()
        state()
    return found


@pytest.mark.slow
def test_work_and_waiting_keep_the_heart_beating_and_a_hang_does_not(tmp_path):
    (found,) = on_ranks(1, beats_in_each_state, tmp_path)
    assert found == {name: not name.startswith(("blocked", "spinning")) for name in found}
