"""`compare` ranks only what is comparable, and says how far to trust the ranking."""

import csv
import io
import subprocess
import sys

import pytest
from scipy import stats
from support.experiments import command, command_json, write_run
from support.ranks import ROOT
from support.stored import copy_stored_run

from torchtitan_mini.utils.errors import UserError


def write_grid(folder, losses_by_rate):
    for rate, losses in losses_by_rate.items():
        for seed, loss in enumerate(losses):
            write_run(folder / f"{rate}-{seed}", [5, loss], {"optimizer.lr": rate, "training.seed": seed})


@pytest.mark.slow
def test_seeds_share_a_row_and_a_t_test_says_which_differences_are_noise(tmp_path):
    losses = {0.001: [3.3, 3.32, 3.31], 0.002: [3.02, 3.06, 3.01], 0.004: [3.0, 3.04, 2.99]}
    write_grid(tmp_path, losses)
    result = command_json("compare", tmp_path, tmp_path / "0.001-0", "--plot", tmp_path / "curves.png")
    assert result["metric"] == "val_loss"
    assert [row["settings"] for row in result["rows"]] == [{"optimizer.lr": rate} for rate in (0.004, 0.002, 0.001)]
    for row in result["rows"]:
        own = losses[row["settings"]["optimizer.lr"]]
        assert (row["mean"], row["stderr"], len(row["runs"])) == pytest.approx((sum(own) / 3, stats.sem(own), 3))
    expected = [stats.ttest_ind(losses[0.004], losses[rate]).pvalue > 0.05 for rate in (0.002, 0.001)]
    assert [row["within_spread"] for row in result["rows"][1:]] == expected == [True, False]
    text = command("compare", tmp_path)
    assert "rank 2 is within the spread" in text and "0.004, is at the edge of the grid. Try a higher" in text
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_rows_with_one_seed_borrow_the_spread_of_the_others(tmp_path):
    # The variance is 2e-4 with one degree of freedom, so two single seeds differ from 12.71 x 0.02 = 0.254 apart.
    write_grid(tmp_path, {0.001: [3.0], 0.002: [3.25], 0.003: [3.26], 0.004: [4.0, 4.02]})
    assert [row["within_spread"] for row in command_json("compare", tmp_path)["rows"]] == [None, True, False, False]


def test_a_ladder_is_shown_by_name_and_only_a_key_that_varies_alone_has_an_edge(tmp_path):
    keys = ["model.n_layers", "model.ffn_hidden_dim", "lr_scheduler.warmup_steps", "training.local_batch_size"]
    keys += ["validation.freq", "checkpoint.interval"]
    for size in (2, 4):
        for rate in (0.01, 0.02):
            write_run(
                tmp_path / f"{size}K-{rate}", [9 - size - rate], dict.fromkeys(keys, size) | {"optimizer.lr": rate}
            )
    lines = command("compare", tmp_path).splitlines()
    assert [line.split()[:3] for line in lines[:2]] == [["rank", "run", "val_loss"], ["1", "4K-0.02", "4.9800"]]
    assert "The rows differ in 7 settings, which --csv lists." in lines
    assert [line.split(",")[0] for line in lines if "edge" in line] == ["The best optimizer.lr"]
    assert set(keys) < set(next(csv.reader(io.StringIO(command("compare", tmp_path, "--csv")))))


def test_a_run_that_has_not_finished_is_shown_and_never_ranked(tmp_path):
    write_grid(tmp_path, {0.001: [3.3], 0.002: [3.0], 0.003: [2.0]})
    write_run(tmp_path / "unlucky", [5, 9], {"optimizer.lr": 0.003, "training.seed": 1}, status="diverged")
    write_run(tmp_path / "stopped", [1], {"optimizer.lr": 0.004}, status="stopped")
    write_run(tmp_path / "killed", [1], {"optimizer.lr": 0.005}, status="running")
    waiting = write_run(tmp_path / "waiting", [1], {"optimizer.lr": 0.006})
    waiting.config_file.rename(waiting.planned_config_file)
    waiting.summary_file.unlink()
    result = command_json("compare", tmp_path, "--plot", tmp_path / "curves.svg")
    assert [(row["status"], row["mean"], row["stderr"]) for row in result["rows"]] == [
        ("finished", 3.0, None),
        ("finished", 3.3, None),
        *((status, None, None) for status in ("not started", "stopped", "failed", "diverged")),
    ]
    text = command("compare", tmp_path)
    assert "edge" not in text and "1 finished, 1 diverged" in text and "stopped at step 1" in text


def test_a_waiting_seed_shares_the_row_of_those_that_have_derived_their_batch_size(tmp_path):
    for rate, seed, has_begun in [(0.1, 0, True), (0.1, 1, False), (0.2, 0, True), (0.3, 0, False)]:
        settings = {"optimizer.lr": rate, "training.seed": seed, "training.global_batch_size": 4}
        folder = write_run(tmp_path / f"{rate}-{seed}", [3], settings)
        folder.planned_config_file.write_text(folder.config_file.read_text().replace("global_batch_size = 4\n", ""))
        if not has_begun:
            folder.config_file.unlink()
            folder.summary_file.unlink()
    result = command_json("compare", tmp_path)
    assert [(row["settings"], len(row["runs"]), row["mean"]) for row in result["rows"]] == [
        ({"optimizer.lr": 0.2}, 1, 3),
        ({"optimizer.lr": 0.1}, 2, None),
        ({"optimizer.lr": 0.3}, 1, None),
    ]
    (note,) = result["notes"]
    assert "once all of its seeds have finished" in note


def test_a_difference_that_the_table_hides_is_named(tmp_path):
    for index, name in enumerate(["before", "after"]):
        folder = write_run(tmp_path / name, [3 + index])
        summary = folder.summary() | {"code": {"sources": name}}
        summary["data"]["training"][0]["text"] = name
        folder.write_summary(summary)
    write_run(tmp_path / "long", [2], {"training.seq_len": 512})
    notes = " ".join(command_json("compare", tmp_path)["notes"])
    for part in ("ran different code", "its content was different", "the same seed", "differ in training.seq_len"):
        assert part in notes


def test_runs_are_compared_at_equal_tokens_flops_or_time(tmp_path):
    write_run(tmp_path / "small", [4, 3.5, 3.2, 3], {"model.dim": 64}, parameters=1000, tokens=4000, seconds=4)
    write_run(tmp_path / "large", [3.8, 3.4, 3.1, 2.9], {"model.dim": 128}, parameters=2000, tokens=4000, seconds=16)
    for at, expected in {
        "tokens": {128: 2.9, 64: 3},
        "tokens=1.5K": {128: 3.6, 64: 3.75},
        "flops": {64: 3, 128: 3.4},
        "time": {64: 3, 128: 3.8},
        "time=8": {128: 3.4, 64: None},
    }.items():
        rows = command_json("compare", tmp_path, "--at", at)["rows"]
        assert [row["settings"]["model.dim"] for row in rows] == list(expected)
        assert [row["mean"] for row in rows] == pytest.approx(list(expected.values()))


def test_a_last_value_is_found_wherever_it_is_in_a_long_file(tmp_path):
    folder = write_run(tmp_path / "long", [3.0] * 999 + [2.5])
    folder.metrics_file.write_text(
        '{"step": 0, "tokens": 0, "flops": 0, "early": 7}\n' + folder.metrics_file.read_text()
    )
    for metric, expected in {"val_loss": 2.5, "early": 7}.items():
        assert command_json("compare", tmp_path, "--metric", metric)["rows"][0]["mean"] == expected


def test_across_tokenizers_the_metric_is_bits_per_byte(tmp_path):
    write_run(tmp_path / "bytes", [2.0], {"model.tokenizer_path": "bytes"}, bits=1.4)
    write_run(tmp_path / "pieces", [5.0], {"model.tokenizer_path": "pieces"}, tokenizer="pieces", bits=0.4)
    result = command_json("compare", tmp_path)
    assert (result["metric"], [row["mean"] for row in result["rows"]]) == ("val_bpb/web", [2.0, 2.8])
    for metric in ("val_loss", "val_loss/web", "loss"):
        with pytest.raises(UserError, match="different tokenizers"):
            command("compare", tmp_path, "--metric", metric)


@pytest.mark.parametrize(
    ("facts", "flags", "message"),
    [
        ({"text": "news"}, [], "different validation data"),
        ({"text": "news", "tokenizer": "pieces"}, [], "different validation data"),
        ({"limit": "512 tokens"}, [], "different amounts"),
        ({"training": "code"}, ["--metric", "loss"], "different training data"),
        ({}, ["--metric", "val_los"], "The nearest is val_loss"),
    ],
)
def test_what_is_not_comparable_is_refused(tmp_path, facts, flags, message):
    write_run(tmp_path / "one", [3.0])
    write_run(tmp_path / "other", [2.0], **facts)
    with pytest.raises(UserError, match=message):
        command("compare", tmp_path, *flags)


def test_a_users_text_stays_text_in_a_csv_cell_and_in_a_plot(tmp_path):
    texts = ['=HYPERLINK("x")', "a, b/c $\\frac$", "two\nlines", "a\r=1+1"]
    for index, text in enumerate(texts):
        write_run(tmp_path / f"@{index}", [index + 1], {"job.description": text})
    rows = list(csv.DictReader(io.StringIO(command("compare", tmp_path, "--csv", "--plot", tmp_path / "a.pdf"), "")))
    assert [row["job.description"] for row in rows] == [f"'{texts[0]}", *texts[1:]]
    assert [(row["mean"], row["runs"]) for row in rows] == [("1", "'@0"), ("2", "'@1"), ("3", "'@2"), ("4", "'@3")]


def test_runs_of_earlier_releases_are_listed(tmp_path):
    folders = [copy_stored_run(f"splits-{commit}", tmp_path) / "run" for commit in ("4eb6f5d", "0f381b0")]
    result = command_json("compare", *folders)
    assert [(row["status"], row["tokens"], row["mean"]) for row in result["rows"]] == [("failed", 64, None)] * 2


def test_reading_runs_imports_no_torch(tmp_path):
    write_grid(tmp_path, {0.001: [3.3]})
    code = "import sys; from torchtitan_mini.cli import compare; compare.main(sys.argv[1:]); print(sorted(sys.modules))"
    modules = subprocess.check_output([sys.executable, "-c", code, tmp_path], cwd=ROOT, text=True)
    assert "3.3000" in modules and "'torch'" not in modules and "'matplotlib'" not in modules
