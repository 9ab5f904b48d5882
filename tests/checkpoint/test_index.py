"""What keeps a large job's saves cheap: the index, folded and made once, and replicas that share the writing."""

import io
import json
import pickle
import shutil
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.plain import REPLICATE2, TP2
from support.runs import assert_same_tensors, curve, manifest, run, saving_run, step_folder, tensors
from torch.distributed.checkpoint.metadata import _MEM_FORMAT_ENCODING, MetadataIndex

from torchtitan_mini.checkpoint import index, writing
from torchtitan_mini.checkpoint.reading import _IndexUnpickler, open_checkpoint
from torchtitan_mini.checkpoint.tensors import TensorShard
from torchtitan_mini.model.contract import ParameterRule
from torchtitan_mini.model.transformer import Transformer
from torchtitan_mini.utils.errors import UserError


@contextmanager
def as_a_large_job():
    def build(contents):
        print("An index is made")
        return index.build_index(contents)

    with (
        mock.patch.object(index, "MAX_UNFOLDED_CHUNKS", 0),
        mock.patch.object(writing, "build_index", build),
        mock.patch.object(dist, "all_gather_object", None),
        mock.patch.object(dist, "gather_object", None),
    ):
        yield


@pytest.mark.slow
def test_replicas_share_the_writing_and_torch_reads_a_folded_index_that_is_made_once(tmp_path):
    alone = saving_run(tmp_path)
    run(alone)
    settings = alone | REPLICATE2 | TP2 | {"job.dump_folder": tmp_path / "large", "training.steps": 6}
    assert run(settings, as_a_large_job, ranks=4).count("An index is made") == 1
    assert (manifest(alone, 6).format_version, manifest(settings, 6).format_version) == (1, 2)
    sizes = [(step_folder(settings, 6) / writing.data_file(rank)).stat().st_size for rank in range(4)]
    assert min(sizes) > 0.6 * max(sizes)

    by_torch, checkpoint = tensors(settings, 6), open_checkpoint(step_folder(settings, 6))
    assert_same_tensors({name: checkpoint.tensor(name) for name in checkpoint.tensor_names()}, by_torch)
    torch.testing.assert_close(by_torch, tensors(alone, 6), rtol=1e-3, atol=1e-4)


class Growing(torch.optim.Optimizer):
    """Its state gets a further tensor in steps 1 and 3."""

    def __init__(self, groups):
        super().__init__(groups, {})

    def step(self):
        state = self.state[self.param_groups[0]["params"][0]]
        state["steps"] = state.get("steps", 0) + 1
        state["first" if state["steps"] < 3 else "second"] = torch.full([3], float(state["steps"]))


@pytest.mark.slow
def test_the_index_is_made_anew_when_the_state_changes_its_form(tmp_path):
    settings = saving_run(tmp_path) | {"optimizer.name": f"{__name__}:Growing"}
    assert run(settings, as_a_large_job).count("An index is made") == 2
    found = {name.split(".")[-1]: value[0] for name, value in tensors(settings, 6).items() if "optimizer" in name}
    assert found == {"first": 2, "second": 6}


def contents(ranks, layers):
    """Each layer has a matrix whose last shard is short, and whose length in a file is its number of rows."""
    merged = {}
    for rank in range(ranks):
        shard = torch.empty(1 if rank == ranks - 1 else 3, 5, device="meta")
        piece = TensorShard(shard, torch.Size([3 * rank, 0]), torch.Size([3 * ranks - 2, 5]))
        own = writing.contents_of(f"file {rank}", {f"layer {n}": piece for n in range(layers)}, [len(shard)] * layers)
        merged = index.merge_contents(merged, own)
    return merged


def test_a_folded_index_grows_with_ranks_plus_tensors_and_both_readers_find_each_piece():
    large = index.build_index(contents(512, 100))
    assert large.format_version == 2 and len(large.pickled) < 100 * 512 + 500 * 100
    readings = [pickle.loads(large.pickled), _IndexUnpickler(io.BytesIO(large.pickled)).load()]
    assert type(readings[0].storage_data) is dict and len(readings[0].storage_data) == 512 * 100
    for read, rank, layer in product(readings, [0, 17, 511], [0, 99]):
        rows, place = 1 if rank == 511 else 3, read.storage_data[MetadataIndex(f"layer {layer}", [3 * rank, 0])]
        assert (place.relative_path, place.offset, place.length) == (f"file {rank}", rows * layer, rows)
        assert read.state_dict_metadata[f"layer {layer}"].chunks[rank].sizes == (rows, 5)


def test_an_index_may_name_an_enums_member_as_python_3_11_2_does_and_no_other_attribute():
    def read(owner, name):
        class Attribute:
            def __reduce__(self):
                return getattr, (owner, name)

        return _IndexUnpickler(io.BytesIO(pickle.dumps(Attribute()))).load()

    assert read(_MEM_FORMAT_ENCODING, "TORCH_CONTIGUOUS_FORMAT") is _MEM_FORMAT_ENCODING.TORCH_CONTIGUOUS_FORMAT
    for owner, name in [(_MEM_FORMAT_ENCODING, "__class__"), (MetadataIndex, "__init__"), ("text", "upper")]:
        with pytest.raises(pickle.UnpicklingError, match="getattr, which is not allowed"):
            read(owner, name)


def test_pieces_that_leave_a_gap_are_not_saved():
    lacking = contents(4, 2)
    lacking.popitem()
    with pytest.raises(UserError, match="shards of layer 0 do not make up the whole"):
        index.build_index(lacking)


def test_a_checkpoint_of_format_2_resumes(tmp_path):
    """The run of format 1's fixture, with a folded index. Never make it anew: users have such checkpoints."""
    fixtures = Path(__file__).parents[1] / "fixtures"
    shutil.copytree(fixtures / "format-2", tmp_path / "run")
    settings = {"job.config_file": fixtures / "format-1/run.toml", "job.dump_folder": tmp_path / "run"}
    assert manifest(settings, 2).format_version == 2
    assert "Resuming from step 2" in run(settings | {"training.dataset_path": fixtures / "format-1/text.txt"})
    expected = json.loads((fixtures / "format-1/unbroken-losses.json").read_text())
    assert curve(settings) == pytest.approx(expected[2:], rel=1e-5)


class WithEmptyBuffer(Transformer):
    parameter_rules = {"nothing": ParameterRule(std=0)}

    def __init__(self, args):
        super().__init__(args)
        self.register_buffer("nothing", torch.empty(0))


def test_a_buffer_without_elements_is_saved_and_resumed(tmp_path):
    settings = saving_run(tmp_path) | {"model.name": f"{__name__}:WithEmptyBuffer", "training.steps": 1}
    run(settings)
    assert "Resuming from step 1" in run(settings | {"training.steps": 2})
    assert tensors(settings, 2)["nothing"].shape == (0,)
