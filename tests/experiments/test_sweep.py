"""`sweep` checks all runs before it starts any, and its runs are those that `train` makes."""

import os
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest
import tomli_w
from support.experiments import command, command_json, write_run
from support.ranks import NO_GPUS, ROOT, TIMEOUT_SECONDS, train
from support.runs import assert_same_tensors, saving_run, tensors, without

from torchtitan_mini.config.keys import nested_keys
from torchtitan_mini.experiments.grid import assign_folders, expand, parse_axis
from torchtitan_mini.experiments.hparams import HParams
from torchtitan_mini.experiments.schedule import Scheduler, slot_environments
from torchtitan_mini.experiments.sweep import write_plans
from torchtitan_mini.launch.process import RunFailedError
from torchtitan_mini.metrics.run_folder import RunFolder
from torchtitan_mini.utils.errors import UserError

ENVIRONMENT = os.environ | NO_GPUS | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}


@pytest.fixture
def base(tmp_path):
    settings = without(saving_run(tmp_path), "job.dump_folder")
    settings |= {"training.dataset_path": str(tmp_path / "tokens.npy"), "validation.enable": True}
    (tmp_path / "base.toml").write_text(tomli_w.dumps(nested_keys(settings | {"validation.holdout": 0.1})))
    return tmp_path / "base.toml"


def plan(base, *varied, seeds=None, flags=None):
    variants = expand([str(base)], list(map(parse_axis, varied)), seeds, flags or {})
    return assign_folders(variants, base.parent / "out", lambda config: config)


@pytest.mark.parametrize(
    ("argument", "values"),
    [
        ("optimizer.lr=1e-3, 0.002", [0.001, 0.002]),
        ("job.description=a b,it's,isn't,c/d=e,1", ["a b", "it's", "isn't", "c/d=e", "1"]),
        ("""job.description="a,b",'c,"d',e""", ["a,b", 'c,"d', "e"]),
        ('compile.components=["model", "loss"],["loss"]', [["model", "loss"], ["loss"]]),
        ("training.sources.my-code.weight=0,0.5", [0, 0.5]),
    ],
)
def test_values_are_read_as_flags_are(argument, values):
    assert parse_axis(argument).values == values


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--vary", "optimizer.lr=0.001,fast"], r"lr=fast\] optimizer.lr"),
        (["--vary", "optimizer.lr=0.001,1e-3"], "twice"),
        (["--vary", "training.tokens=1K,1000"], "same settings"),
        (["--vary", "optimizer.lr=0.001,", "0.002"], "no empty value or unquoted space"),
        (["--vary", "optimizer.rl=1,2"], "unknown key"),
        (["--vary", "model.n_heads=2,7"], r"n_heads=7\] model"),
        (["--vary", "training.dataset_path=nowhere.txt"], "nowhere.txt"),
        (["--vary", "optimizer.lr=1,2", "--seeds", "501"], "1,002 runs"),
        (["--vary", "optimizer.lr=1", "--vary", "optimizer.lr=2"], "varied twice"),
        (["--vary", "job.dump_folder=a,b"], "folder of its own"),
        (["--checkpoint.folder", "../shared"], "shared by all runs"),
    ],
)
def test_a_bad_sweep_is_refused_before_it_writes_anything(base, flags, message):
    with pytest.raises(UserError, match=message):
        command("sweep", base, "--out", base.parent / "out", *flags)
    assert not (base.parent / "out").exists()


def test_any_text_gets_a_plain_folder_of_its_own_and_keeps_it_as_the_sweep_grows(base):
    texts = f"job.description=../x,a b,a/b,A b,$(touch y),{'é' * 300},{'z' * 300}"
    first = plan(base, texts)
    assert {run.folder.path.parent for run in first} == {base.parent / "out"}
    assert len({run.name.lower() for run in first}) == 7
    assert all(len(run.name) < 120 and not set(run.name) & set(" $()é") for run in first)
    write_plans(first)
    grown = plan(base, "optimizer.lr=0.5,0.003", texts, seeds=2)
    assert [run.name for run in grown[7:14]] == [run.name for run in first]
    assert len({run.name for run in grown}) == 28
    edited = plan(base, texts, flags={"training.steps": 7})
    assert not {run.name for run in edited} & {run.name for run in first}
    assert "training.steps" in edited[0].note


def test_a_sweep_does_not_take_a_folder_that_another_has_planned_meanwhile(base):
    mine = plan(base, "optimizer.lr=0.1")
    other = plan(base, "optimizer.lr=0.1", flags={"training.steps": 7})
    write_plans(other)
    write_plans(other)
    with pytest.raises(UserError, match="another sweep has taken"):
        write_plans(mine)
    assert other[0].folder.planned_config().training.steps == 7


def test_a_sweep_does_not_go_on_with_another_batch_size_unasked(tmp_path, monkeypatch):
    monkeypatch.delenv("NGPU", raising=False)
    flags = ["debug_model.toml", "--out", tmp_path, "--vary", "optimizer.lr=0.1,0.2", "--slurm"]
    variants = expand(["debug_model.toml"], [parse_axis("optimizer.lr=0.1")], None, {})
    (first,) = assign_folders(variants, tmp_path, lambda config: config)
    write_plans([first])
    first.folder.write_summary({"status": "finished", "ranks": 4})
    with pytest.raises(UserError, match="Set NGPU=4 to keep it"):
        command("sweep", *flags)


def test_a_dry_run_lists_the_cost_and_writes_nothing(base):
    lines = command("sweep", base, "--out", base.parent / "out", "--vary", "training.tokens=2560,5120", "--dry-run")
    short, long = (line.split() for line in lines.splitlines()[1:3])
    assert (short[0], short[-3], long[-3]) == ("base_tokens=2560", "2.56K", "5.12K")
    assert float(long[-2]) == pytest.approx(2 * float(short[-2]), rel=0.01)
    assert not (base.parent / "out").exists()


def test_a_varied_key_that_has_no_effect_is_named(base):
    flags = ["--vary", "profiling.profile_freq=20,30", "--dry-run"]
    assert "No effect" in command("sweep", base, "--out", base.parent / "out", *flags)


def test_jobs_get_their_own_share_of_the_visible_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    for jobs, ranks, expected in [(2, 2, ["4,5", "6,7"]), (5, 1, ["4", "5", "6", "7", "4"])]:
        assert [each["CUDA_VISIBLE_DEVICES"] for each in slot_environments(jobs, ranks, gpus=4)] == expected


def test_tensorboards_hparams_view_lists_the_settings_and_results(tmp_path):
    from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
    from tensorboard.context import RequestContext
    from tensorboard.plugins import base_plugin
    from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups

    for rate, status in [(0.25, "finished"), (0.5, "finished"), (1.0, "stopped")]:
        folder = write_run(tmp_path / str(rate), [3 + rate], {"optimizer.lr": rate}, status=status)
        folder.planned_config_file.write_text(folder.config_file.read_text())
        folder.write_summary(folder.summary() | {"loss": 3})
    HParams(tmp_path).write_all()
    events = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(tmp_path)).Reload()
    provider = data_provider.MultiplexerDataProvider(events, str(tmp_path))
    backend = backend_context.Context(base_plugin.TBContext(data_provider=provider))
    request = api_pb2.ListSessionGroupsRequest(
        allowed_statuses=api_pb2.Status.values(), slice_size=9, include_metrics=True
    )
    groups = list_session_groups.Handler(RequestContext(), backend, "", request).run().session_groups
    shown = {
        group.hparams["optimizer.lr"].number_value: [
            m.value for m in group.metric_values if m.name.tag == "final/val_loss"
        ]
        for group in groups
    }
    assert shown == {0.25: [3.25], 0.5: [3.5], 1.0: []}


def test_a_killed_runs_cause_is_shown_even_if_the_disk_is_too_full_to_record_it(base, capsys):
    runs = plan(base, "optimizer.lr=0.1")
    with mock.patch("torchtitan_mini.experiments.schedule.RunProcess") as process:
        process().wait.side_effect = RunFailedError("It was ended by SIGKILL\nIts log:\nstep 1\nstep 2\nstep 3")
        with mock.patch.object(RunFolder, "write_summary", side_effect=OSError), pytest.raises(OSError):
            Scheduler(runs, 1, mock.Mock()).run([{}], may_fork=False)
        assert capsys.readouterr().out.endswith("train.log\n  It was ended by SIGKILL\n  step 2\n  step 3\n")
        assert Scheduler(runs, 1, mock.Mock()).run([{}], may_fork=False) == 1
    assert "SIGKILL" in runs[0].folder.summary()["reason"]


def test_a_run_that_outlives_its_killed_sweep_and_finishes_gets_its_hparams_from_the_next(base):
    (run,) = plan(base, "optimizer.lr=0.1")
    write_hparams = mock.Mock()
    scheduler = Scheduler([run], 1, write_hparams)
    run.folder.write_summary({"status": "finished"})
    assert scheduler.run([{}], may_fork=False) == 0
    write_hparams.assert_called_once_with(run.folder)


def start(*arguments):
    program = [sys.executable, "-m", "torchtitan_mini", "sweep", *arguments]
    return subprocess.Popen(program, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.slow
def test_a_killed_sweep_goes_on_and_its_runs_equal_those_run_alone(base, tmp_path):
    out = tmp_path / "my runs"
    flags = [base, "--out", out, "--training.steps", "80", "--checkpoint.interval", "20"]
    first, second = (RunFolder(out / f"base_lr={rate}") for rate in (0.001, 0.002))
    with start(*flags, "--vary", "optimizer.lr=0.001,0.002") as sweep:
        wait_until(lambda: (second.path / "checkpoint/step-20").exists() or sweep.poll() is not None)
        sweep.kill()
        os.kill(int(second.lock_file.read_text().split()[1]), signal.SIGKILL)
    wait_until(lambda: not second.is_in_use())
    assert [folder.summary()["status"] for folder in (first, second)] == ["finished", "failed"]
    finished = first.summary()

    with start(*flags, "--vary", "optimizer.lr=1e30,0.001,0.002", "--jobs", "2") as sweep:
        output = sweep.communicate()[0]
    assert sweep.returncode == 0 and "2 of 3 runs to do" in output, output
    assert first.summary() == finished and "Resuming from step" in second.log_file.read_text()
    assert [row["status"] for row in command_json("compare", out)["rows"]] == ["finished", "finished", "diverged"]

    alone = {"job.config_file": base, "job.dump_folder": tmp_path / "alone", "optimizer.lr": 0.002}
    train(alone | {"training.steps": 80, "checkpoint.interval": 20})
    assert_same_tensors(tensors({"job.dump_folder": second.path}, 80), tensors(alone, 80))
    for key in ("loss", "validation"):
        assert second.summary()[key] == RunFolder(tmp_path / "alone").summary()[key]


@pytest.mark.slow
def test_a_task_of_the_job_array_trains_its_run_whatever_its_path_holds(base, tmp_path):
    out = tmp_path / "it's $(touch injected) {x}"
    command("sweep", base, "--out", out, "--vary", "optimizer.lr=0.001,0.002", "--slurm", "--jobs", "5")
    assert "#SBATCH --array=0-1%5\n" in (out / "sweep.slurm").read_text()
    task = ENVIRONMENT | {"SLURM_ARRAY_TASK_ID": "1"}
    subprocess.run(["bash", out / "sweep.slurm"], cwd=tmp_path, env=task, check=True, timeout=TIMEOUT_SECONDS)
    rows = command_json("compare", out)["rows"]
    assert [(row["settings"]["optimizer.lr"], row["status"]) for row in rows] == [
        (0.002, "finished"),
        (0.001, "not started"),
    ]
    assert not (tmp_path / "injected").exists()
