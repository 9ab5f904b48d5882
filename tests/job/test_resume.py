"""A run that is stopped and started again is the same run."""

import gzip
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from support.plain import LAYOUTS, TP2
from support.ranks import ROOT, metrics
from support.runs import (
    assert_same_tensors,
    check_at_launch,
    copy_of,
    curve,
    is_last_rank,
    manifest,
    run,
    run_until,
    saving_run,
    step_folder,
    steps_saved,
    tensors,
    unbroken,  # noqa: F401
    without,
    write_tokens,
)

from torchtitan_mini.convert import formats
from torchtitan_mini.utils.errors import UserError

# ruff: noqa: F811

EXCLUDE = "checkpoint.exclude_from_loading"
ROUNDING = 2e-6


def elsewhere(settings):
    return settings | {"job.dump_folder": settings["job.dump_folder"].with_name("other")}


@pytest.mark.slow
def test_two_resumes_across_an_epochs_end_are_bit_equal_and_keep_the_schedule(tmp_path):
    # 45 sequences, so that epochs end inside steps 6 and 12.
    whole = saving_run(tmp_path, tokens=721) | {"training.steps": 12, "checkpoint.interval": 100}
    whole |= {"lr_scheduler.warmup_steps": 4, "lr_scheduler.total_steps": 10, "lr_scheduler.decay_ratio": 0.4}
    parts = elsewhere(whole)
    run(whole)
    run_until(4, parts)
    run_until(8, parts)
    assert "Resuming from step 8" in run(parts)
    for key in ("step", "loss", "grad_norm", "tokens", "epochs"):
        assert curve(parts, key) == curve(whole, key)
    factors = [0.25, 0.5, 0.75, 1, 1, 1, 1, 0.75, 0.5, 0.25, 0.25, 0.25]
    assert curve(parts, "lr") == pytest.approx([0.003 * factor for factor in factors])
    assert_same_tensors(tensors(parts, 12), tensors(whole, 12))


@pytest.mark.slow
def test_a_resume_from_every_step_across_an_epochs_end(tmp_path):
    whole = saving_run(tmp_path, tokens=321) | {"training.steps": 7, "checkpoint.interval": 100}
    run(whole)
    for step in range(1, 7):
        run_until(step, elsewhere(whole))
    run(elsewhere(whole))
    assert curve(elsewhere(whole)) == curve(whole)


@pytest.mark.slow
def test_uneven_shards_go_from_layout_to_layout(unbroken, tmp_path):
    settings = copy_of(unbroken, tmp_path, up_to=2)
    for step, layout in [(3, "fsdp_tp"), (4, "replicate"), (5, "tp")]:
        ranks, degrees = LAYOUTS[layout]
        run_until(step, settings | degrees, ranks=ranks)
    run(settings)
    assert curve(settings) == pytest.approx(curve(unbroken), rel=ROUNDING)
    torch.testing.assert_close(tensors(settings, 6), tensors(unbroken, 6), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        {"optimizer.name": "Muon"},
        {"optimizer.early_step_in_backward": True, "training.max_norm": 0, "training.local_batch_size": 8},
        {"optimizer.name": "torch.optim:NAdam"},
        pytest.param({"optimizer.implementation": "foreach"}, marks=pytest.mark.slow),
        pytest.param(
            {"optimizer.implementation": "foreach", "compile.enable": True, "compile.backend": "aot_eager"},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["muon", "in-backward", "lazy-state", "foreach", "compiled"],
)
def test_every_optimizer_resumes_bit_for_bit(tmp_path, optimizer):
    whole = saving_run(tmp_path) | optimizer | {"training.steps": 4}
    run(whole)
    resumed = copy_of(whole, tmp_path, up_to=2)
    run(resumed)
    assert curve(resumed) == curve(whole)
    assert_same_tensors(tensors(resumed, 4), tensors(whole, 4))


@pytest.mark.slow
def test_a_users_optimizer_with_plain_numbers_and_local_shards_changes_layout(tmp_path):
    whole = saving_run(tmp_path) | {"optimizer.name": "support.runs:Homemade"}
    run(whole, ranks=2)
    resumed = copy_of(whole, tmp_path, up_to=2)
    run_until(4, resumed, ranks=2)
    assert_same_tensors(tensors(resumed, 4), tensors(whole, 4))
    run_until(5, resumed | {"parallelism.pipeline_parallel_degree": 2}, ranks=2)
    run(resumed)
    assert curve(resumed) == pytest.approx(curve(whole), rel=ROUNDING)
    torch.testing.assert_close(tensors(resumed, 6), tensors(whole, 6))


@pytest.mark.slow
def test_factored_state_changes_layout(tmp_path):
    whole = saving_run(tmp_path) | {"optimizer.name": "support.runs:Factored"}
    run(whole)
    resumed = copy_of(whole, tmp_path, up_to=2)
    run_until(4, resumed, ranks=2)
    run(resumed)
    assert curve(resumed) == pytest.approx(curve(whole), rel=ROUNDING)


def test_state_that_differs_between_ranks_is_refused(tmp_path):
    settings = saving_run(tmp_path) | {"optimizer.name": "support.runs:Homemade", "optimizer.kwargs.keeps": "own norm"}
    with pytest.raises(UserError, match="differs between ranks"):
        run(settings, ranks=2)
    assert steps_saved(settings) == []


@pytest.mark.slow
def test_a_mix_with_a_stream_resumes_on_another_layout(tmp_path):
    (tmp_path / "hub").mkdir()
    for shard in range(3):
        rows = "".join(json.dumps({"text": f"Row {row} of shard {shard}{'!' * row}"}) + "\n" for row in range(20))
        (tmp_path / "hub" / f"train-{shard}.json.gz").write_bytes(gzip.compress(rows.encode()))
    whole = without(saving_run(tmp_path), "training.dataset_path") | {"job.config_file": tmp_path / "mix.toml"}
    (tmp_path / "mix.toml").write_text(
        f"[lr_scheduler]\nwarmup_steps = 2\n[metrics]\nlog_freq = 1\n"
        f"[[training.sources]]\ndataset = '{tmp_path / 'hub'}'\nweight = 2\n"
        f"[[training.sources]]\ndataset_path = '{tmp_path / 'tokens.npy'}'\n"
    )
    run(whole, ranks=2)
    resumed = copy_of(whole, tmp_path, up_to=2)
    run(resumed)
    assert curve(resumed) == pytest.approx(curve(whole), rel=ROUNDING)
    assert manifest(resumed, 6).data_state == manifest(whole, 6).data_state
    assert len(manifest(whole, 6).data_state["cursors"]) == 8


@pytest.mark.slow
def test_the_first_mean_after_a_resume_and_each_step_once_in_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = saving_run(tmp_path) | {"metrics.log_freq": 4, "metrics.enable_tensorboard": True}
    settings |= {"lr_scheduler.total_steps": 6}
    run(settings | {"training.steps": 5})
    run(settings | {"training.steps": 8})
    first = metrics(settings["job.dump_folder"])[-1]["loss"]
    shutil.rmtree(step_folder(settings, 8))
    with (settings["job.dump_folder"] / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "lo')
    run(settings | {"training.steps": 8})

    each = elsewhere(settings) | {"training.steps": 8, "metrics.log_freq": 1, "metrics.enable_tensorboard": False}
    run(each)
    assert curve(settings, "step") == [1, 4, 5, 8]
    assert curve(settings)[-1] == first == pytest.approx(sum(curve(each)[4:]) / 4, rel=1e-12)
    (events,) = (settings["job.dump_folder"] / "tb").iterdir()
    reader = EventAccumulator(str(events), purge_orphaned_data=False).Reload()
    points = reader.Scalars("loss_metrics/global_avg_loss")
    assert [point.step for point in points] == [1, 4, 5, 8]
    assert [point.value for point in points] == pytest.approx(curve(settings))


def test_a_resume_finds_its_own_metrics_after_another_run_used_the_folder(unbroken, tmp_path):
    """Earlier releases let one do so."""
    settings = copy_of(unbroken, tmp_path, up_to=4)
    lines, stranger = settings["job.dump_folder"] / "metrics.jsonl", '{"step": 1, "loss": 9.0}\n'
    lines.rename(lines.with_name("metrics.1.jsonl"))
    lines.write_text(stranger)
    run(settings)
    assert curve(settings) == curve(unbroken)
    assert (settings["job.dump_folder"] / "metrics.2.jsonl").read_text() == stranger


@pytest.mark.slow
def test_changed_settings_take_effect_and_are_logged(unbroken, tmp_path):
    settings = copy_of(unbroken, tmp_path, up_to=4)
    changed = {"optimizer.lr": 0.0, "training.global_batch_size": 4, "training.skip_sequences": 3, "training.steps": 7}
    log = run(settings | changed)
    assert "optimizer.lr from 0.003 to 0.0" in log and "training.global_batch_size from 8 to 4" in log
    assert curve(settings, "tokens")[3:] == [512, 576, 640, 704]
    assert manifest(settings, 7).data_state["position"] == 4 * 8 + 3 + 3 * 4
    assert_same_tensors(tensors(settings, 7)["output.weight"], tensors(settings, 4)["output.weight"])


@pytest.mark.parametrize(("ranks", "batch"), [(1, 8), (2, 8), (4, 16)])
def test_an_unset_global_batch_keeps_the_saved_one_where_the_ranks_allow(unbroken, ranks, batch):
    assert check_at_launch(without(unbroken, "training.global_batch_size"), ranks).spec.global_batch_size == batch


def test_a_finished_run_says_so_and_writes_nothing(unbroken, tmp_path):
    settings = copy_of(unbroken, tmp_path)
    before = metrics(settings["job.dump_folder"])
    assert "already finished" in run(settings)
    assert metrics(settings["job.dump_folder"]) == before


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"model.n_layers": 3}, "model.n_layers: is 3, but .*step-6 has 2"),
        ({"model.norm_eps": 0.1}, "model.norm_eps: is 0.1"),
        ({"optimizer.name": "Muon"}, 'optimizer.name: is Muon.*exclude_from_loading = \\["optimizer"\\]'),
        ({"training.seed": 1}, 'training.seed: is 1.*exclude_from_loading = \\["dataloader"\\]'),
        ({"checkpoint.load_step": 3}, "there is no step 3.*only the steps 2, 4, 6"),
        ({"checkpoint.load_step": 3, "job.dump_folder": "new"}, "there is no step 3.*has no checkpoint"),
    ],
)
def test_what_would_be_another_run_is_refused_by_name(unbroken, changed, message):
    with pytest.raises(UserError, match=message):
        check_at_launch(unbroken | {"training.steps": 8} | changed)


@pytest.mark.slow
def test_annealing_keeps_the_moments_and_starts_the_data_afresh_once(unbroken, tmp_path):
    settings = copy_of(unbroken, tmp_path) | {"training.steps": 8, "training.seq_len": 8}
    settings |= {"training.dataset_path": write_tokens(tmp_path / "better.npy", seed=1)}
    with pytest.raises(UserError, match=r"training\.dataset_path: is"):
        check_at_launch(settings)
    settings |= {EXCLUDE: '["dataloader"]'}
    assert "The data starts again" in run_until(7, settings)
    assert "starts again" not in run(settings)
    assert manifest(settings, 8).data_state["position"] == 16
    assert tensors(settings, 8)["optimizer.norm.weight.step"] == 8


@pytest.mark.slow
def test_the_optimizer_and_the_schedule_start_afresh_once(unbroken, tmp_path):
    settings = copy_of(unbroken, tmp_path) | {"training.steps": 10, EXCLUDE: '["optimizer", "lr_scheduler"]'}
    run_until(7, settings)
    run(settings)
    assert curve(settings, "lr")[6:] == pytest.approx([0.0015, 0.003, 0.003, 0.0015])
    assert tensors(settings, 10)["optimizer.norm.weight.step"] == 4
    assert manifest(settings, 10).data_state["position"] == 80


def test_new_data_begins_a_phase_in_which_every_exclusion_acts_again(unbroken, tmp_path):
    settings = copy_of(unbroken, tmp_path) | {EXCLUDE: "dataloader,lr_scheduler,optimizer"}
    for last in (8, 10):
        tokens = write_tokens(tmp_path / f"{last}.npy", seed=last)
        run(settings | {"training.steps": last, "training.dataset_path": tokens})
        assert tensors(settings, last)["optimizer.norm.weight.step"] == 2
    assert curve(settings, "lr")[6:] == pytest.approx([0.0015, 0.003] * 2)


class CountsInItsGroups(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
        super().step()


def test_state_of_whole_groups_is_not_dealt_to_other_groups(tmp_path):
    settings = saving_run(tmp_path) | {"optimizer.name": f"{__name__}:CountsInItsGroups"}
    run(settings | {"training.steps": 1})
    regrouped = settings | {"optimizer.param_groups": '[{pattern = "norm"}]'}
    with pytest.raises(UserError, match=r"optimizer\.param_groups.*its own grouping"):
        check_at_launch(regrouped)
    check_at_launch(regrouped | {EXCLUDE: "optimizer"})
    by_role = settings | {"optimizer.param_groups": '[{role = "norm"}]', EXCLUDE: "optimizer"}
    run(by_role | {"training.steps": 2})
    del by_role[EXCLUDE]
    check_at_launch(by_role | {"optimizer.param_groups": '[{role = "norm", lr_factor = 2}]'})
    with pytest.raises(UserError, match=r"optimizer\.param_groups.*its own grouping"):
        check_at_launch(by_role | {"optimizer.param_groups": '[{role = "head"}]'})


def test_load_step_goes_back_once_and_keeps_the_later_checkpoints(unbroken, tmp_path):
    settings = copy_of(unbroken, tmp_path) | {"training.skip_sequences": 40}
    back = settings | {"checkpoint.load_step": 2, "checkpoint.keep_latest_k": 1}
    folder = settings["job.dump_folder"]
    run_until(3, back)
    assert steps_saved(settings) == [2, 3]
    assert sorted(os.listdir(folder / "checkpoint" / "abandoned")) == ["step-4", "step-6"]
    assert (folder / "metrics.1.jsonl").read_text() == (unbroken["job.dump_folder"] / "metrics.jsonl").read_text()
    assert curve(settings)[:2] == curve(unbroken)[:2] and curve(settings)[2] != curve(unbroken)[2]

    assert check_at_launch(settings).checkpoint.manifest.step == 3
    assert check_at_launch(back | TP2, ranks=2).checkpoint.manifest.step == 3
    assert check_at_launch(back | {"training.skip_sequences": 80}).checkpoint.manifest.step == 2


def test_initial_weights_come_alone_and_need_no_checkpoint_enable(unbroken, tmp_path):
    settings = saving_run(tmp_path) | {"checkpoint.initial_load_path": step_folder(unbroken, 4)}
    log = run(without(settings, "checkpoint.interval") | {"checkpoint.enable": False, "training.skip_sequences": 32})
    assert curve(settings)[0] == curve(unbroken)[4] and "No effect" not in log
    assert curve(settings, "step")[0] == 1 and steps_saved(settings) == []


def saving_between_the_ranks_starts():
    def newest_step(folder):
        return folder / "checkpoint" / ("step-6" if is_last_rank() else "step-4")

    return mock.patch.object(formats, "newest_step", newest_step)


def test_ranks_that_find_different_steps_of_a_live_run_do_not_mix_them(unbroken, tmp_path):
    settings = saving_run(tmp_path) | {"checkpoint.initial_load_path": unbroken["job.dump_folder"]}
    with pytest.raises(UserError, match=r"found different weights there \(step 4 of run \w+, step 6 of"):
        run(settings, saving_between_the_ranks_starts, ranks=2)


@pytest.mark.slow
def test_the_tokenizer_travels_with_the_weights_and_a_runs_own_checkpoint_wins(tmp_path):
    import tokenizers

    text, original = tmp_path / "text.txt", tmp_path / "tokenizer.json"
    text.write_text("A tokenizer outlives its file. " * 100)
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train([str(text)], vocab_size=270, special_tokens=["<|endoftext|>"], show_progress=False)
    bpe.save(str(original))
    plain = without(saving_run(tmp_path), "model.vocab_size") | {"training.dataset_path": text, "training.steps": 2}
    run(plain | {"model.tokenizer_path": original})
    with pytest.raises(UserError, match=r"model\.tokenizer_path.*another tokenizer"):
        check_at_launch(plain | {"model.vocab_size": 270, EXCLUDE: '["dataloader"]'})
    original.unlink()

    child = elsewhere(plain) | {"checkpoint.initial_load_path": plain["job.dump_folder"]}
    with pytest.raises(UserError, match=r"model\.dim: is 64.*initial_load_path"):
        check_at_launch(child | {"model.dim": 64})
    run(child, ranks=2)
    assert manifest(child, 2).tokenizer == manifest(plain, 2).tokenizer
    assert tensors(child, 2)["optimizer.norm.weight.step"] == 2
    shutil.rmtree(plain["job.dump_folder"])
    job = check_at_launch(child)
    assert job.tokenizer.encode("outlives") == bpe.encode("outlives").ids and job.initial is None


@pytest.mark.parametrize(("name", "message"), [("gone", "no folder"), (".", "not a checkpoint of torchtitan-mini")])
def test_other_initial_weights_are_refused(tmp_path, name, message):
    with pytest.raises(UserError, match=f"checkpoint.initial_load_path: .*{message}"):
        check_at_launch(saving_run(tmp_path) | {"checkpoint.initial_load_path": tmp_path / name})


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    """Never make this fixture anew: users have such checkpoints."""
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format-1", tmp_path / "format-1")
    settings = {"job.config_file": folder / "run.toml", "job.dump_folder": folder}
    assert "Resuming from step 2" in run(settings | {"training.dataset_path": folder / "text.txt"})
    expected = json.loads((folder / "unbroken-losses.json").read_text())
    assert curve(settings) == pytest.approx(expected[2:], rel=1e-5)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_soak_in_short():
    soak = subprocess.run([sys.executable, ROOT / "benchmarks/soak.py", "--kills=4"], capture_output=True, text=True)
    assert soak.returncode == 0, soak.stdout + soak.stderr
