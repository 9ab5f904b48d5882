"""Branches, and the ways in which a second job could harm the first."""

import os
import re
import shutil

import pytest
from support.plain import TP2
from support.ranks import flags, metrics
from support.runs import (
    assert_same_tensors,
    check_at_launch,
    contents,
    copy_of,
    curve,
    manifest,
    run,
    run_until,
    saving_run,
    step_folder,
    steps_saved,
    tensors,
    unbroken,  # noqa: F401
)

from torchtitan_mini.config.load import config_from_flags
from torchtitan_mini.launch.lock import hold_folders
from torchtitan_mini.utils.errors import UserError

# ruff: noqa: F811


def branch_of(settings, trunk, folder):
    keys = {"checkpoint.initial_load_path": trunk, "checkpoint.initial_load_model_only": False}
    return settings | keys | {"job.dump_folder": folder}


@pytest.mark.slow
def test_a_branch_without_changes_equals_its_trunk_and_only_reads_it(unbroken, tmp_path):
    before = contents(unbroken["job.dump_folder"])
    branch = branch_of(unbroken, step_folder(unbroken, 2), tmp_path) | {"checkpoint.keep_latest_k": 1}
    assert "Branching from step 2" in run_until(3, branch)
    assert "Resuming from step 3" in run(branch)
    assert [line["step"] for line in metrics(tmp_path)] == [3, 4, 5, 6]
    assert all(curve(branch, key) == curve(unbroken, key)[2:] for key in ("loss", "lr", "tokens"))
    assert_same_tensors(tensors(branch, 6), tensors(unbroken, 6))
    saved, run_id = manifest(branch, 6), manifest(unbroken, 2).run_id
    assert saved.trunk == {"path": str(step_folder(unbroken, 2)), "run_id": run_id, "step": 2}
    assert saved.run_id != run_id and sorted(os.listdir(tmp_path / "checkpoint")) == [".lock", "step-6"]
    assert contents(unbroken["job.dump_folder"]) == before


@pytest.mark.slow
def test_a_branch_takes_another_layout_while_its_trunk_runs_on_and_deletes(unbroken, tmp_path):
    trunk = copy_of(unbroken, tmp_path, up_to=2) | {"checkpoint.keep_latest_k": 1}
    branch = branch_of(trunk, trunk["job.dump_folder"], tmp_path / "branch") | TP2
    with hold_folders(config_from_flags(flags(trunk))[0]):
        check_at_launch(branch, 2)
    run(trunk)
    assert steps_saved(trunk) == [6]
    run(branch, ranks=2)
    assert curve(branch) == pytest.approx(curve(unbroken)[2:], rel=1e-5)


def test_a_branch_that_cannot_be_is_refused_and_holds_nothing(unbroken, tmp_path):
    trunk, branch = unbroken["job.dump_folder"], branch_of(unbroken, step_folder(unbroken, 2), tmp_path / "branch")
    for changed, message in [
        ({"job.dump_folder": trunk}, "a branch must not write to its trunk"),
        ({"checkpoint.folder": trunk / "checkpoint"}, "a branch must not write to its trunk"),
        ({"checkpoint.initial_load_path": trunk}, "training.steps: counts from the trunk's start"),
        ({"checkpoint.initial_load_path": tmp_path / "none"}, "There is no folder"),
        ({"checkpoint.initial_load_path": "/no-such-trunk"}, "There is no folder"),
        ({"checkpoint.initial_load_path": trunk.parent}, "is not a checkpoint of torchtitan-mini"),
        ({"model.n_layers": 3}, "model.n_layers: is 3"),
        ({"optimizer.name": "Muon"}, "has the state of AdamW"),
    ]:
        with pytest.raises(UserError, match=message):
            check_at_launch(branch | changed)
        assert not list(tmp_path.rglob("*.distcp"))
    with pytest.raises(UserError, match=r"a branch needs checkpoint\.initial_load_path"):
        check_at_launch(unbroken | {"checkpoint.initial_load_model_only": False})


def test_a_branch_does_not_resume_from_checkpoints_that_are_not_its_own(unbroken, tmp_path):
    """The path names the trunk's dump folder or a copy of its step, so it does not show whose folder this is."""
    shared = {"checkpoint.folder": tmp_path / "scratch"}
    run_until(3, first := branch_of(unbroken, step_folder(unbroken, 2), tmp_path / "first") | shared)
    assert check_at_launch(first | {"job.dump_folder": tmp_path / "requeued"}).checkpoint.manifest.step == 3
    copied = shutil.copytree(step_folder(unbroken, 2), tmp_path / "kept")
    for branch in [
        branch_of(first, tmp_path / "first", tmp_path / "second"),
        branch_of(unbroken, copied, unbroken["job.dump_folder"]),
    ]:
        with pytest.raises(UserError, match=r"holds another run|which this branch would take over"):
            check_at_launch(branch)


@pytest.mark.slow
def test_a_second_job_can_neither_share_nor_take_over_a_runs_checkpoints(unbroken, tmp_path):
    first = copy_of(unbroken, tmp_path)
    second = first | {"job.dump_folder": tmp_path / "b", "checkpoint.folder": first["job.dump_folder"] / "checkpoint"}
    with (
        hold_folders(config_from_flags(flags(first))[0]),
        pytest.raises(UserError, match=r"checkpoint\.folder: another job"),
    ):
        run(second)
    with pytest.raises(UserError, match=r"holds another run.*checkpoint\.load_step: is 2"):
        run(second | {"checkpoint.load_step": 2})
    assert steps_saved(first) == [2, 4, 6]


@pytest.mark.slow
def test_load_step_does_not_go_back_again_after_the_project_has_moved(tmp_path):
    (tmp_path / "old").mkdir()
    run_until(4, settings := saving_run(tmp_path / "old"))
    run_until(5, settings | {"checkpoint.load_step": 2})
    shutil.move(tmp_path / "old", tmp_path / "new")
    assert "Resuming from step 5" in run(saving_run(tmp_path / "new") | {"checkpoint.load_step": 2})


@pytest.mark.slow
def test_a_run_that_is_made_longer_warms_up_again_through_a_resume_and_offers_the_branch(tmp_path):
    short = saving_run(tmp_path) | {"lr_scheduler.warmup_steps": 4, "lr_scheduler.decay_steps": 4, "training.steps": 9}
    run(short)
    longer = copy_of(short, tmp_path / "a", up_to=9) | {"training.steps": 20}
    log = run_until(11, longer)
    assert "warms up again" not in run(longer)
    factors = [0.25, 0.4375, 0.625, 0.8125, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    assert curve(longer, "lr")[8:] == pytest.approx([0.003 * factor for factor in factors])
    assert f"initial_load_path {step_folder(longer, 4)} --checkpoint.no-initial_load_model_only" in log

    keep = re.search(r"To keep the earlier schedule, set (.*)", log)[1]
    kept = copy_of(short, tmp_path / "b", up_to=9) | {"training.steps": 20} | dict([keep.split(" = ")])
    assert "warms up again" not in run_until(10, kept) and curve(kept, "lr")[9] == curve(short, "lr")[8]
