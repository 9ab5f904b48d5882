"""A grown or upcycled model starts as the stored one, and trains and exports as transformers' class does."""

import json

import numpy as np
import pytest
import tokenizers
import torch
from support.ecosystem import check, command, no_warning, run_from, their_loss, their_model
from support.families import CASES, make_theirs, their_config
from support.plain import CP2, EP2, PP2, TP2, plain_model, spec_for
from support.ranks import on_ranks
from support.runs import curve, run, saving_run, tensors
from support.sharded import builder, whole_weights
from support.stored_start import (
    TRACED,
    UNBALANCED,
    assert_theirs,
    save_with_gradients,
    start_from,
    take_step,
    tokens_of,
)

from torchtitan_mini.convert import warm_start
from torchtitan_mini.convert.warm_start import WarmStart
from torchtitan_mini.job.initial_weights import initial_notes
from torchtitan_mini.model.init import whole
from torchtitan_mini.utils.errors import UserError

# On two ranks, the first has only old rows, and the second has old and new ones. On four, the last has only new ones.
GROWN = {"model.vocab_size": 351}
SPARSE = {"model.moe.num_experts": 4}
# The weights stay as they start.
STILL = {"checkpoint.enable": True, "optimizer.lr": 0}
TOKENS = tokens_of(257)
RESULTS = {"grown": ("llama", GROWN), "tied": ("qwen3", GROWN), "upcycled": ("mistral", UNBALANCED)}


def grown_by_hand(case):
    model = make_theirs(case)
    model.resize_token_embeddings(351, mean_resizing=False)
    for end in (model.get_input_embeddings(), model.get_output_embeddings()):
        end.weight.data[257:] = end.weight.data[:257].mean(0)
    return model


def upcycled_by_hand():
    """Only the routers are ours: they are those that a sparse model from nothing would start with."""
    from transformers import AutoModelForCausalLM

    dense = make_theirs("mistral")
    config = their_config("mixtral", **CASES["mistral"][1], rms_norm_eps=dense.config.rms_norm_eps)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    model.load_state_dict(dense.state_dict(), strict=False)
    routers = [block.feed_forward.router.weight for block in plain_model(spec_for(SPARSE)).layers.values()]
    for layer, old, router in zip(model.model.layers, dense.model.layers, routers, strict=True):
        layer.mlp.experts.gate_up_proj.data[:] = torch.cat([old.mlp.gate_proj.weight, old.mlp.up_proj.weight])
        layer.mlp.experts.down_proj.data[:] = old.mlp.down_proj.weight
        layer.mlp.gate.weight.data[:] = router
    return model


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("warm")
    for case in ("llama", "qwen3", "mistral", "gemma3", "mixtral", "qwen3_5"):
        make_theirs(case).save_pretrained(root / case)
    make_theirs("llama", attention_bias=False, mlp_bias=False).save_pretrained(root / "plain")
    save_with_gradients(grown_by_hand("llama"), root / "grown")
    save_with_gradients(grown_by_hand("qwen3"), root / "tied")
    save_with_gradients(upcycled_by_hand(), root / "upcycled")
    return root


def compare(folders, cases):
    with builder() as build:
        for result, layout in cases:
            stored, settings = RESULTS[result]
            spec, step, family = start_from(build, folders / stored, settings | layout)
            case = f"{result} {layout}"
            assert_theirs(whole_weights(step), spec, family, folders / result / "weights", case, rtol=0, atol=1e-7)
            _, gradients = take_step(spec, step)
            assert gradients.keys() == dict(spec.model.meta.named_parameters()).keys()
            assert_theirs(gradients, spec, family, folders / result / "gradients", case)


TWO_RANKS = [*((result, layout) for result in RESULTS for layout in ({}, PP2)), ("tied", CP2), ("upcycled", EP2)]
FOUR_RANKS = [("grown", TP2), ("tied", TRACED), ("upcycled", TP2 | EP2), ("upcycled", CP2 | TRACED)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "cases"), [(2, TWO_RANKS), pytest.param(4, FOUR_RANKS, marks=pytest.mark.slow)], ids=["two", "four"]
)
def test_the_first_weights_and_every_gradient_are_those_of_a_model_made_by_hand(folders, ranks, cases):
    on_ranks(ranks, compare, folders, cases)


def started(settings):
    """Return the initial weights of a run as a plain model, and the WarmStart that gave them."""
    job = check(settings)
    start = WarmStart(job.initial, job.spec.model)
    model = job.spec.model.copy().to_empty(device="cpu").requires_grad_(False)
    for name, values in model.state_dict().items():
        start.fill(name, *whole(values.fill_(torch.nan)))
    return model, start


@pytest.mark.parametrize(
    ("case", "moe"),
    [
        ("plain", {"top_k": 1}),
        ("qwen3", {"hidden_dim": 80, "first_dense_layers": 1}),
        ("gemma3", {"num_shared_experts": 2, "score_func": "sigmoid", "route_scale": 2.5, "top_k": 3}),
        ("mistral", {"num_expert_groups": 2, "num_limited_groups": 1, "load_balance_coeff": 0.01}),
        ("mistral", {"top_k": 4, "route_norm": False}),
    ],
)
def test_the_old_logits_are_unchanged_under_any_routing(folders, tiny_run, case, moe, monkeypatch):
    monkeypatch.setattr(warm_start, "BLOCK_ELEMENTS", 3200)
    moe = {f"model.moe.{key}": value for key, value in moe.items()}
    model, start = started(run_from(folders / case, tiny_run) | GROWN | SPARSE | moe)
    expected = their_model(folders / case)(TOKENS).logits
    logits = model(TOKENS)
    torch.testing.assert_close(logits[..., :257], expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(logits[..., 257:], expected.mean(-1, keepdim=True).expand(-1, -1, 94), rtol=0, atol=1e-4)

    # Any shard has the same bits, and what adds nothing at first can still learn.
    for name, values in model.state_dict().items():
        for box in ([slice(n // 2, n) for n in values.shape], [slice(n * 3 // 4, n) for n in values.shape]):
            shard = torch.full_like(values[tuple(box)], torch.nan)
            start.fill(name, shard, tuple(box))
            assert torch.equal(shard, values[tuple(box)]), name
    model.requires_grad_()(TOKENS, TOKENS).backward()
    assert all(weight.grad.flatten(0, -2).any(0).all() for name, weight in model.named_parameters() if ".w2." in name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "name", "architecture"),
    [
        ("plain", {"model.name": "mixtral"}, "MixtralForCausalLM"),
        ("qwen3", {}, "Qwen3MoeForCausalLM"),
        ("qwen3_5", {}, "Qwen3_5MoeForCausalLM"),
    ],
)
def test_an_upcycled_run_has_the_dense_loss_and_exports_to_the_sparse_family(
    folders, tiny_run, tmp_path, case, name, architecture
):
    settings = run_from(folders / case, tiny_run) | SPARSE | STILL | name
    assert "Upcycling: each of a layer's 4 experts" in run(settings)
    dense = their_model(folders / case)
    assert curve(settings) == [pytest.approx(their_loss(dense, np.load(tmp_path / "tokens.npy"), 16, 8), rel=1e-5)]
    if case == "plain":
        log = run(settings | {"training.steps": 2})
        assert "Resuming from step 1" in log and "Changed since the checkpoint: model." not in log
    assert check(settings | {"training.steps": 3}).checkpoint  # The same command resumes.
    command("export", tmp_path / "run", tmp_path / "out")
    with no_warning():
        sparse = their_model(tmp_path / "out")
    assert type(sparse).__name__ == architecture
    torch.testing.assert_close(sparse(TOKENS).logits, dense(TOKENS).logits, rtol=1e-4, atol=1e-4)


def test_our_own_checkpoint_grows_and_upcycles(tmp_path, tiny_run):
    (tmp_path / "first").mkdir()
    first = saving_run(tmp_path / "first") | {"training.steps": 2}
    run(first)
    settings = run_from(first["job.dump_folder"], tiny_run)
    model, _ = started(settings | GROWN | SPARSE)
    dense, _ = started(settings)
    torch.testing.assert_close(model(TOKENS)[..., :257], dense(TOKENS))
    old = tensors(first, 2)["output.weight"]
    assert torch.equal(model.output.weight[:257], old)
    torch.testing.assert_close(model.output.weight[257:], old.mean(0).expand(94, -1))
    # A resume or a branch keeps the optimizer's state, which has the old shapes.
    with pytest.raises(UserError, match=r"model.vocab_size: is 351, but .* has 257. For a new run from its weights"):
        check(settings | GROWN | {"checkpoint.initial_load_model_only": False, "training.steps": 4})


def save_tokenizer(folder, words, special=("<eos>", "<end>"), added=()):
    """The ids are those of 300 common words, then of `words`, of the special tokens and of the added ones."""
    vocabulary = {word: index for index, word in enumerate([*(f"w{n}" for n in range(300)), *words])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(added))
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"eos_token": "<eos>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def test_added_tokens_train_and_are_exported(tmp_path, tiny_run):
    """The stored model has 304 ids and 305 rows, so one added token finds a row and two need new ones."""
    from transformers import AutoTokenizer

    base = make_theirs("qwen3", vocab_size=305, eos_token_id=[302, 303])
    base.save_pretrained(save_tokenizer(tmp_path / "base", ["a", "b"]))
    larger = save_tokenizer(tmp_path / "larger", ["a", "b"], added=["xx", "yy", "zz"])
    (tmp_path / "text.txt").write_text("a xx b yy w7 zz " * 50)
    settings = run_from(tmp_path / "base", tiny_run) | STILL | {"training.dataset_path": tmp_path / "text.txt"}
    settings |= {"model.tokenizer_path": larger, "model.vocab_size": 307}

    for words, message in [
        (["b", "a"], "id 300 was 'a', and is 'b' now"),
        (["a", "b", "c"], "'<eos>' had the id 302, and has 303 now"),
    ]:
        with pytest.raises(UserError, match=f"model.tokenizer_path: {message}"):
            check(settings | {"model.tokenizer_path": save_tokenizer(tmp_path / "moved", words, added=["xx"])})

    job = check(settings | {"model.tokenizer_path": tmp_path / "base"})
    notes = initial_notes(job.initial, job.spec.config.model, job.spec.model, job.tokenizer)
    assert any("no text reaches the new rows" in note for note in notes)

    log = run(settings | {"training.freeze": "tok_embeddings"})
    assert "while tok_embeddings.weight is frozen, its new rows" in log
    assert "adds 3 tokens, from the id 304 on" in log and "The added ids below 305 take rows" in log
    command("export", tmp_path / "run", tmp_path / "out")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").encode("a xx zz") == [300, 304, 306]
    with no_warning():
        grown = their_model(tmp_path / "out")
    assert grown.generation_config.eos_token_id == [302, 303]
    assert grown.lm_head.weight is grown.model.embed_tokens.weight and len(grown.lm_head.weight) == 307
    torch.testing.assert_close(grown(TOKENS).logits[..., :305], base(TOKENS).logits)


@pytest.mark.parametrize(
    ("case", "settings", "message"),
    [
        ("plain", {"model.vocab_size": 256}, "model.vocab_size: is 256, but .* has 257. A vocabulary can only grow"),
        ("plain", SPARSE | {"model.moe.route_norm": False}, "model.moe.route_norm: .* would not sum to 1"),
        ("plain", SPARSE | {"model.moe.hidden_dim": 24}, "model.moe.hidden_dim: is 24, so an expert cannot hold"),
        ("llama", SPARSE, "model.moe.num_experts: .* have biases"),
        ("plain", SPARSE | GROWN | {"model.dim": 64}, "model.dim: is 64, but"),
        ("qwen3", SPARSE | {"model.name": "mixtral"}, "model.name: is mixtral, but"),
        ("mixtral", {"model.moe.num_experts": 8}, "model.moe.num_experts: is 8, but .* has 4"),
    ],
)
def test_what_would_not_start_as_the_stored_model_is_refused(folders, tiny_run, case, settings, message):
    with pytest.raises(UserError, match=message):
        check(run_from(folders / case, tiny_run) | settings)
