"""What a job does while its store is down or its save is stuck, and after it has diverged."""

import errno
import threading
from contextlib import contextmanager
from unittest import mock

import pytest
from support.launchers import faulty_run
from support.ranks import flags, launch
from support.runs import before_each_step, run, saving_run, steps_saved

from torchtitan_mini.checkpoint import stall
from torchtitan_mini.checkpoint.writing import Writer
from torchtitan_mini.cli import train
from torchtitan_mini.launch import launcher, restarts
from torchtitan_mini.runtime.heartbeat import heartbeat
from torchtitan_mini.runtime.inherited import ATTEMPT_VARIABLE
from torchtitan_mini.storage import retries
from torchtitan_mini.utils.errors import TransientError, UserError


@pytest.mark.parametrize("down", ["checkpoint.folder", "training.dataset_path"])
def test_a_restart_waits_for_a_store_that_is_down_and_a_first_start_does_not(s3, tmp_path, monkeypatch, down):
    settings, url = saving_run(tmp_path), s3.new_bucket()
    s3.put(f"{url}/tokens.npy", settings["training.dataset_path"].read_bytes())
    argv = flags(settings | {down: f"{url}/run" if down == "checkpoint.folder" else f"{url}/tokens.npy"})
    monkeypatch.setattr(retries, "PAUSES_SECONDS", ())
    monkeypatch.setattr(launcher, "launch", lambda *_: 77)
    pauses = []

    def pause(seconds):
        pauses.append(seconds)
        s3.fault = s3.fault if len(pauses) < 2 else None

    monkeypatch.setattr(restarts, "time", mock.Mock(sleep=pause, monotonic=lambda: 0))
    with s3.failing(lambda *_: 503):
        with mock.patch.dict("os.environ"), pytest.raises((UserError, OSError), match="a fault of the store"):
            train.main(argv)
        assert not pauses
        with (
            mock.patch.dict("os.environ", {ATTEMPT_VARIABLE: '{"restarts": 1}'}),
            pytest.raises(SystemExit, match="77"),
        ):
            train.main(argv)
    assert len(pauses) == 2


def test_the_wait_ends_and_is_not_for_a_mistake(monkeypatch):
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    monkeypatch.setattr(restarts, "time", mock.Mock(monotonic=mock.Mock(side_effect=range(0, 10**6, 1000))))
    for error, tries in [(TransientError(errno.EIO, "down"), 4), (UserError("no such key"), 1)]:
        start_job = mock.Mock(side_effect=error)
        with pytest.raises(type(error)):
            restarts.retry_during_outages(start_job)
        assert start_job.call_count == tries


@contextmanager
def stuck_save():
    """The save blocks for good, and by the watch's clock every step takes an hour."""
    clock = mock.Mock(monotonic=mock.Mock(side_effect=range(0, 10**6, 3600)))
    has_blocked = threading.Event()

    def block(*_):
        has_blocked.set()
        threading.Event().wait()

    with (
        mock.patch.object(Writer, "write", block),
        mock.patch.multiple(stall, time=clock, MAX_GAP_SECONDS=3600),
        before_each_step(lambda _, step: step <= 20 or has_blocked.wait()),
    ):
        yield


def test_a_stuck_save_ends_the_job_long_before_the_next_save(tmp_path):
    """A rank's error arrives here as the text of an AssertionError."""
    settings = saving_run(tmp_path) | {"model.n_layers": 1, "training.global_batch_size": 4, "training.steps": 40}
    settings |= {"checkpoint.interval": 20, "checkpoint.async_mode": "async"}
    with pytest.raises(AssertionError, match=r"TransientError: .* save has made no progress for 10800 s.*step-20"):
        run(settings, stuck_save)


@pytest.mark.parametrize(("state", "is_stuck"), [("blocked", True), ("waiting", False), ("working", False)])
def test_only_a_save_that_neither_works_nor_waits_for_a_rank_is_stuck(monkeypatch, state, is_stuck):
    monkeypatch.setattr(stall, "time", mock.Mock(monotonic=mock.Mock(side_effect=range(0, 10**6, 50))))
    has_begun, may_end = threading.Event(), threading.Event()

    def block():
        has_begun.set()
        may_end.wait()

    thread = threading.Thread(target=heartbeat.waiting()(block) if state == "waiting" else block)
    thread.start()
    has_begun.wait()
    watch = stall.StallWatch(threading.current_thread() if state == "working" else thread, "step-2")
    found = False
    try:
        for _ in range(100):
            watch.check(limit_seconds=300, can_restart=True)
            may_end.wait(0.001)
    except TransientError:
        found = True
    finally:
        may_end.set()
    assert found == is_stuck


@pytest.mark.slow
def test_a_run_that_has_diverged_and_then_crashes_is_not_restarted(tmp_path, monkeypatch):
    settings = faulty_run(tmp_path, monkeypatch) | {"optimizer.lr": 20, "lr_scheduler.warmup_steps": 0}
    settings |= {"job.max_restarts": 2, "checkpoint.interval": 100, "metrics.log_freq": 1}
    done = launch(settings, tmp_path, FAULTS="die@6")
    assert "The run has diverged" in done.stdout and steps_saved(settings) == []
    assert done.returncode == 137 and "not restarted: the run had diverged" in done.stderr, done.stderr
