"""Before a recipe's first step, the log names each validation set that some phase will have trained on."""

import pytest
import tomli_w
from support.plain import TINY
from support.runs import check_at_launch, write_tokens

from torchtitan_mini.config.load import nested_keys
from torchtitan_mini.planner import phases
from torchtitan_mini.utils.device import Card

HOLDOUT = {"validation.holdout": 0.2}
ON_A, ON_B = ({"validation.dataset_path": f"{name}.npy"} for name in "ab")


@pytest.mark.parametrize(
    ("validation", "paths", "expected"),
    [
        (HOLDOUT, ["[ab].npy", "a.npy", "a.npy"], ["phase 'start': The validation set holdout may be trained on"]),
        (HOLDOUT, ["a.npy", "b.npy", "a.npy"], []),
        (ON_B, ["a.npy", "b.npy", "b.npy"], ["phase 'second': The validation set validation is also trained on"]),
        (ON_A, ["a.npy", "b.npy", "b.npy"], []),  # The first phase says that itself.
    ],
)
def test_a_set_that_another_phase_trains_on_gets_one_warning(tmp_path, monkeypatch, validation, paths, expected):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate("ab"):
        write_tokens(tmp_path / f"{name}.npy", seed=seed)
    keys = TINY | validation | {"validation.enable": True, "checkpoint.enable": True, "job.check_memory": False}
    later = [
        nested_keys({"name": name, "start_step": step, "training.dataset_path": path})
        for name, step, path in [("second", 3, paths[1]), ("third", 5, paths[2])]
    ]
    keys |= {"training.steps": 6, "training.dataset_path": paths[0], "phases": later}
    (tmp_path / "recipe.toml").write_text(tomli_w.dumps(nested_keys(keys)))
    warnings = []
    monkeypatch.setattr(phases.log, "warning", warnings.append)
    phases.check_recipe(check_at_launch({"job.config_file": "recipe.toml"}), Card("CPU", 2**30, None))
    assert [warning.partition(",")[0] for warning in warnings] == expected
