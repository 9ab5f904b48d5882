"""run.json and the rows of metrics.jsonl tell the truth however a run ends, and RunFolder reads them back."""

import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial

import pytest
from support.ranks import ROOT, metrics
from support.runs import before_each_step, is_last_rank, nan_gradient_in_steps, run, run_until, saving_run
from support.stored import FIXTURES, copy_stored_run

import torchtitan_mini as mini
from torchtitan_mini.launch.failures import ErrorReport
from torchtitan_mini.launch.lock import hold_folders
from torchtitan_mini.utils.errors import DivergedError, UserError


def flops_per_token(config, seq_len, vocab=257):
    """The manual's formula, for a dense Llama."""
    model = config.model
    head_dim = model.dim // model.n_heads
    attention = 2 * model.dim * head_dim * (model.n_heads + model.n_kv_heads)
    weights = model.n_layers * (attention + 3 * model.dim * model.ffn_hidden_dim) + vocab * model.dim
    return 6 * weights + 12 * model.n_layers * model.dim * seq_len


def fails_in_step(at):
    return before_each_step(lambda _, step: step == at and is_last_rank() and 1 / 0)


@pytest.mark.slow
def test_the_summary_follows_a_run_through_a_stop_a_phase_going_back_and_a_branch(tmp_path):
    settings = saving_run(tmp_path) | {
        "validation.enable": True,
        "validation.holdout": 0.1,
        "validation.freq": 2,
        "job.check_memory": False,
        "training.seq_len": 16,
        "phases": '[{name = "long", start_step = 5, training.seq_len = 32}]',
    }
    folder = mini.RunFolder(settings["job.dump_folder"])
    run_until(3, settings)
    stopped = folder.summary()
    assert [stopped[key] for key in ("status", "signal", "step", "tokens")] == ["stopped", "SIGTERM", 3, 3 * 8 * 16]
    assert stopped["validation"]["step"] == 2

    run(settings)
    summary, rows, config = folder.summary(), folder.metrics(), folder.config()
    short, long = (8 * length * flops_per_token(config, length) for length in (16, 32))
    assert [row["flops"] for row in rows] == [min(r["step"], 4) * short + max(r["step"] - 4, 0) * long for r in rows]
    assert [summary[key] for key in ("status", "reason", "step", "tokens")] == ["finished", None, 6, 8 * (64 + 64)]
    assert summary["flops"] == 4 * short + 2 * long
    assert summary["validation"] == rows[-1] and summary["loss"] == rows[-2]["loss"]
    assert summary["parameters"] - summary["non_embedding_parameters"] == 2 * 257 * config.model.dim
    assert summary["seconds"] > stopped["seconds"] > stopped["training_seconds"] > 0
    assert summary["data"]["validation"]["holdout"]["text"] == stopped["data"]["validation"]["holdout"]["text"]

    branch = settings | {
        "job.dump_folder": tmp_path / "branch",
        "checkpoint.initial_load_path": folder.path / "checkpoint/step-4",
        "checkpoint.initial_load_model_only": False,
    }
    run(branch)
    assert mini.RunFolder(tmp_path / "branch").summary()["flops"] == summary["flops"]

    run_until(3, settings | {"checkpoint.load_step": 2})
    assert [folder.summary()[key] for key in ("status", "step", "flops")] == ["stopped", 3, 3 * short]
    assert folder.summary()["validation"] == stopped["validation"]
    assert json.loads((folder.path / "run.1.json").read_text()) == summary


@pytest.mark.parametrize(
    ("fault", "status", "reason"),
    [
        (partial(fails_in_step, 3), "failed", "ZeroDivisionError"),
        (partial(nan_gradient_in_steps, 2, 3, 4), "diverged", "not finite"),
    ],
)
def test_an_error_is_recorded_as_the_end(tmp_path, fault, status, reason):
    settings = saving_run(tmp_path) | {"training.max_skipped_steps": 3}
    with pytest.raises(Exception, match=r"division|not finite"):
        run(settings, fault)
    summary = json.loads((settings["job.dump_folder"] / "run.json").read_text())
    assert summary["status"] == status and reason in summary["reason"]
    assert summary["diverged_at"] == (2 if status == "diverged" else None)


def test_a_run_whose_loss_stays_high_ends_as_diverged(tmp_path):
    settings = saving_run(tmp_path) | {"optimizer.lr": 10, "lr_scheduler.min_lr_factor": 1}
    run(settings)
    summary = mini.RunFolder(settings["job.dump_folder"]).summary()
    assert (summary["status"], summary["step"]) == ("diverged", 6)


def test_a_failure_during_a_loss_spike_is_no_divergence_so_a_sweep_retries_the_run(tmp_path):
    folder = mini.RunFolder(tmp_path)
    folder.write_summary({"status": "running", "step": 9, "diverged_at": 5})
    folder.record_early_failure("its process was ended by SIGKILL")
    assert folder.summary()["status"] == "failed"
    for error, status in [(UserError("the disk is full"), "failed"), (DivergedError("not finite"), "diverged")]:
        report = ErrorReport.of(error, who="Rank 1")
        folder.record_failure(report.reason, report.has_given_up)
        assert folder.summary()["status"] == status


def test_a_run_counts_as_running_only_while_a_job_holds_its_folder(tmp_path):
    folder = mini.RunFolder(shutil.copytree(FIXTURES / "splits-0f381b0/run", tmp_path / "run"))
    running = {"status": "running", "step": 12, "total_steps": 12, "diverged_at": None}
    folder.write_summary(running)
    with hold_folders(folder.config().with_values({"job.dump_folder": folder.path})):
        folder.record_failure("a second job was refused")
        assert folder.summary() == running
    assert folder.summary()["status"] == "failed"

    folder.lock_file.write_text("process 1 on another-host\n")
    assert folder.summary()["status"] == "running"
    os.utime(folder.lock_file, (0, time.time() - 600))
    assert folder.summary()["status"] == "failed"
    folder.record_early_failure("a later phase could not start")
    folder.record_early_failure("a vaguer reason")
    assert folder.summary()["reason"] == "a later phase could not start"
    folder.record_failure("rank 1 was killed")
    assert folder.summary()["reason"] == "rank 1 was killed"
    folder.record_completion()
    assert folder.summary()["status"] == "finished"


@pytest.mark.parametrize("name", ["splits-4eb6f5d", "splits-0f381b0"])
def test_a_folder_of_an_earlier_release_is_read_and_resumes_with_the_right_flops(tmp_path, name):
    old = copy_stored_run(name, tmp_path)
    folder = mini.RunFolder(old / "run")
    per_step = 32 * flops_per_token(folder.config(), 8)
    assert [row["flops"] for row in folder.metrics()] == [per_step, 2 * per_step]
    summary = folder.summary()
    assert [summary[key] for key in ("status", "step", "non_embedding_parameters")] == ["failed", 2, 108]

    paths = {
        "training.dataset_path": old / "corpus",
        "validation.dataset_path": old / "corpus/validation.jsonl",
        "job.dump_folder": folder.path,
    }
    run({"job.config_file": old / "run.toml"} | paths)
    assert metrics(folder.path)[-1]["flops"] == 12 * per_step
    assert all(row["flops"] == row["step"] * per_step for row in folder.metrics())

    # Without the new fields, it is the folder that an earlier release would have left.
    expected, rows = folder.summary(), folder.metrics()
    folder.summary_file.unlink()
    dropped = [{key: row[key] for key in row if key != "flops" and (key != "tokens" or "loss" in row)} for row in rows]
    folder.metrics_file.write_text("".join(f"{json.dumps(row)}\n" for row in dropped))
    assert folder.metrics() == rows
    for key in ("status", "step", "tokens", "flops", "parameters", "validation", "loss", "tokenizer"):
        assert folder.summary()[key] == expected[key]


def test_a_torn_last_line_is_left_out_and_other_damage_is_named(tmp_path):
    folder = mini.RunFolder(tmp_path)
    with pytest.raises(mini.UserError, match="holds no run"):
        folder.summary()
    folder.config_file.write_text("")
    folder.metrics_file.write_text('{"step": 1, "flops": 2}\n{"step": 2, "fl')
    assert folder.metrics() == [{"step": 1, "flops": 2}]
    folder.write_summary({"status": "finished"})
    reads = "run = mini.RunFolder(sys.argv[1]); run.config(), run.metrics(), run.summary()"
    code = f"import sys, torchtitan_mini as mini; {reads}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, tmp_path], cwd=ROOT, check=True)
    folder.metrics_file.write_text('{"step": 1, "fl\n{"step": 2, "flops": 2}\n')
    with pytest.raises(mini.UserError, match="line 1 "):
        folder.metrics()
