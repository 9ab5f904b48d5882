"""The model learns from the data where conversations end and where padding begins, on every layout."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.corpora import chat_tokenizer, conversations, jsonl
from support.ecosystem import command
from support.plain import CP2, EP2, FULL, PER_OP, PP2, TINY, TP2, assert_all_close, plain_model, spec_for
from support.ranks import metrics, on_ranks, train
from support.sharded import builder, step_and_gradients
from transformers import AutoTokenizer

from torchtitan_mini.config.schema import Source
from torchtitan_mini.data import Catalog, inputs_and_labels, load_tokenizer
from torchtitan_mini.data.legacy import SECOND_RULES
from torchtitan_mini.data.readers.versions import CURRENT_RULES, SECOND_READER
from torchtitan_mini.data.sequences import as_sequence
from torchtitan_mini.data.sources.token_files import CONVERSATION_TOKEN
from torchtitan_mini.evaluate.scorer import step_scorer
from torchtitan_mini.evaluate.validation import score_set
from torchtitan_mini.utils.errors import UserError

EOS, SEQ_LEN = 4, 16
# The lengths of each sequence's conversations, which padding follows. The last sequence is of text.
LENGTHS = [[5, 7], [3], [6, 4, 7], [16], [9], [2, 3, 4], [4, 4], [6, 8, 3]]
SETTINGS = {"training.global_batch_size": 8, "model.init_std": 0.2, "model.head_dim": 16}
MASKED = SETTINGS | {"model.document_masking": True, "model.eos_id": EOS}
MOE = {"num_experts": 4, "top_k": 2, "hidden_dim": 12}
MOE |= {"aux_loss_coeff": 0.3, "router_z_loss_coeff": 0.1, "load_balance_coeff": 0.05}
SPARSE = SETTINGS | {f"model.moe.{key}": value for key, value in MOE.items()}
OWN_FORWARD = {"model.name": "support.models:OwnLoss"}
OWN_EMBEDDING = {"model.name": "support.models:Everything"}


def documents():
    """Each sequence's. Every third token of a conversation is the EOS, and a conversation need not end with one."""
    draw, rows = np.random.default_rng(0), []
    for lengths in LENGTHS:
        rows.append([np.zeros(length, CONVERSATION_TOKEN) for length in lengths])
        for tokens in rows[-1]:
            tokens["id"], tokens["first"][0] = draw.integers(5, 257, len(tokens)), True
            if lengths is LENGTHS[-1]:
                tokens["id"][-1], tokens["target"] = EOS, True
            else:
                tokens["id"][1::3], tokens["target"][len(tokens) // 2 :] = EOS, True
    return rows


def sequences():
    *chats, text = map(np.concatenate, documents())
    return np.stack([*(as_sequence(tokens, SEQ_LEN, CURRENT_RULES) for tokens in chats), text["id"].astype(np.int64)])


def batch(step):
    return map(torch.from_numpy, inputs_and_labels(sequences(), step.reads_marks))


def summed_loss(model, inputs, labels):
    return F.cross_entropy(model(inputs[None])[0], labels, reduction="sum")


def compare_with_conversations_alone(build, settings):
    spec, step = build(MASKED | settings)
    alone, loss = plain_model(spec), 0
    alone.document_end = None
    inputs, labels = map(torch.from_numpy, inputs_and_labels(sequences()))
    for row, lengths in enumerate(LENGTHS):
        for start, stop in zip(np.cumsum([0, *lengths[:-1]]), np.cumsum(lengths), strict=True):
            loss += summed_loss(alone, inputs[row, start:stop], labels[row, start:stop]) / (labels >= 0).sum()
    loss.backward()

    scorer = step_scorer(step, spec.config.training.local_batch_size, SEQ_LEN, settings == OWN_FORWARD)
    rank, ranks = scorer.data_part
    own = sequences()[rank::ranks]
    score = score_set(scorer, iter(np.split(own, len(own) // scorer.rows)))
    assert score.loss == pytest.approx(loss.item(), rel=1e-5), settings
    result, gradients = step_and_gradients(spec, step, *batch(step))
    assert result.loss.item() == pytest.approx(loss.item(), rel=1e-5), settings
    assert_all_close(gradients, {name: weight.grad for name, weight in alone.named_parameters()}, settings)


def compare_with_sequences_cut_before_their_padding(build, settings):
    spec, step = build(SPARSE | settings)
    model, blocks = plain_model(spec), []
    for block in model.layers.values():
        block.register_forward_hook(lambda _, inputs, output: blocks.append(output[1]))
    inputs, labels = map(torch.from_numpy, inputs_and_labels(sequences()))
    lengths = [min(sum(row), SEQ_LEN) for row in LENGTHS]
    losses = [summed_loss(model, inputs[row, :length], labels[row, :length]) for row, length in enumerate(lengths)]
    totals = {name: torch.stack([sums[name] for sums in blocks]).unflatten(0, (8, -1)).sum(0) for name in blocks[0]}
    aux, z = (totals[name].mean() / sum(lengths) for name in ("aux_loss", "router_z_loss"))
    (sum(losses) / (labels >= 0).sum() + MOE["aux_loss_coeff"] * aux + MOE["router_z_loss_coeff"] * z).backward()
    loads = totals["expert_load"]

    result, gradients = step_and_gradients(spec, step, *batch(step))
    assert_all_close(gradients, {name: weight.grad for name, weight in model.named_parameters()}, settings)
    figures = {"aux_loss": aux, "router_z_loss": z, "max_expert_load": loads.max() / loads.mean()}
    assert_all_close({name: result.metrics[name].cpu() for name in figures}, figures, settings, rtol=1e-5)
    for layer, block in step.model.blocks.items():
        expected = MOE["load_balance_coeff"] * (loads.mean() - loads[int(layer)]).sign()
        torch.testing.assert_close(block.feed_forward.router.expert_bias.cpu(), expected)


def compare_each(masked, sparse):
    with builder() as build:
        for settings in masked:
            compare_with_conversations_alone(build, settings)
        for settings in sparse:
            compare_with_sequences_cut_before_their_padding(build, settings)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.cuda)], ids=["cpu", "gpu"])
@pytest.mark.parametrize(
    ("ranks", "masked", "sparse"),
    [
        (1, [{}, FULL, OWN_FORWARD], [{}, PER_OP]),
        (2, [CP2, PP2], [CP2 | EP2, PP2]),
        pytest.param(4, [TP2 | CP2, TP2 | PP2], [TP2 | CP2, TP2 | EP2 | FULL], marks=pytest.mark.slow),
    ],
    ids=["one", "two", "tensor"],
)
def test_neither_a_neighbour_nor_padding_changes_what_a_conversation_teaches(ranks, masked, sparse, gpu):
    on_ranks(ranks, compare_each, masked, sparse, gpu=gpu)


def test_a_users_modules_see_plain_ids_and_a_batch_that_they_reshape_is_refused():
    model = plain_model(spec_for(MASKED | OWN_EMBEDDING))
    plain, marked = (torch.from_numpy(inputs_and_labels(sequences(), keep)[0]) for keep in (False, True))
    seen = []
    model.embed = lambda input_ids, positions: seen.append(input_ids) or model.tok_embeddings(input_ids)
    whole = model(marked)
    assert torch.equal(seen[0], plain)

    forward = model.forward
    model.forward = lambda input_ids: torch.cat([forward(row) for row in input_ids.split(1)])
    torch.testing.assert_close(model(plain)[-1], whole[-1])
    with pytest.raises(UserError, match="changes the shape of input_ids"):
        model(marked)


def test_training_validation_and_eval_mask_turns_that_end_with_the_eos(tmp_path):
    rows = [row for row in conversations(12) if len(row) == 4][:3]
    (tmp_path / "chat.jsonl").write_text(jsonl(rows, "messages"))
    (tmp_path / "reversed.jsonl").write_text(jsonl(rows[::-1], "messages"))
    settings = TINY | {"model.vocab_size": 320, "model.init_std": 0.2, "model.document_masking": True}
    settings |= {"model.tokenizer_path": chat_tokenizer(tmp_path / "tokenizer"), "job.dump_folder": tmp_path / "run"}
    settings |= {"training.seq_len": 384, "training.local_batch_size": 1, "training.steps": 1, "optimizer.lr": 1e-12}
    settings |= {"validation.enable": True, "checkpoint.enable": True, "metrics.enable_tensorboard": False}
    for section, name in [("training", "chat"), ("validation", "reversed")]:
        settings |= {f"{section}.dataset_path": tmp_path / f"{name}.jsonl", f"{section}.text_column": "messages"}
    train(settings)

    theirs, losses = AutoTokenizer.from_pretrained(tmp_path / "tokenizer"), []
    alone = plain_model(spec_for({"model.vocab_size": 320, "model.init_std": 0.2}))
    for row in rows:
        ids = torch.tensor(theirs.apply_chat_template(row)["input_ids"])
        each = F.cross_entropy(alone(ids[None, :-1])[0], ids[1:], reduction="none").tolist()
        for turn in (1, 3):
            start = len(theirs.apply_chat_template(row[:turn])["input_ids"] + theirs.encode("<|start|>assistant\n"))
            losses += each[start - 1 : ids.tolist().index(theirs.eos_token_id, start)]
    found = [metrics(tmp_path / "run", key)[0][key] for key in ("loss", "val_loss")]
    found.append(json.loads(command("eval", tmp_path / "run", "--json"))["loss"])
    assert found == pytest.approx([np.mean(losses)] * 3, rel=1e-5)


@pytest.mark.parametrize("key", ["dataset_path", "dataset"])
def test_a_source_of_an_earlier_release_has_no_marks_and_so_cannot_be_masked_at_every_turn(tmp_path, key):
    (tmp_path / "chat").mkdir()
    (tmp_path / "chat" / "train.jsonl").write_text(jsonl(conversations(30), "messages"))
    source = Source(**{key: str(tmp_path / "chat")}, text_column="messages")
    tokenizer = load_tokenizer(chat_tokenizer(tmp_path / "tokenizer"))
    Catalog(tokenizer, 320, document_end=tokenizer.eos_id).open(source, "training", 64)
    with pytest.raises(UserError, match=r"model\.document_masking would hide"):
        Catalog(tokenizer, 320, document_end=tokenizer.eos_id).open(source, "training", 64, SECOND_READER)
    earlier = as_sequence(np.concatenate(documents()[0]), SEQ_LEN, SECOND_RULES)
    assert np.array_equal(inputs_and_labels(earlier, keep_marks=True), inputs_and_labels(sequences()[0]))
