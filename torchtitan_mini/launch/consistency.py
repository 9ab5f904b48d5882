"""This module refuses a job whose nodes have different configs or data. Each node may read its own copy."""

import os
import socket
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from datetime import timedelta
from typing import Any

from torchtitan_mini.data.sources.corpus import Corpus
from torchtitan_mini.data.sources.corpus_files import needs_tokenizing
from torchtitan_mini.job.plan import PhaseRun
from torchtitan_mini.job.resume import settings
from torchtitan_mini.job.run_data import add_recovery_advice
from torchtitan_mini.job.spec import PATH_KEYS
from torchtitan_mini.runtime import device as devices
from torchtitan_mini.runtime.hosts import HostGroup
from torchtitan_mini.utils.errors import UserError, prefixed, raise_if_any

# Nodes may keep the same files at different paths, so these keys are compared by content.
LOCATION_KEYS = (
    *PATH_KEYS,
    "job.config_file",
    "checkpoint.folder",
    "training.sources",
    "validation.sets",
    "validation.tasks",
)
MUON_REPLICAS = "The kind of device, for Muon with parallelism.data_parallel_replicate_degree above 1"
# A dead node is noticed at once anyway, so this timeout only has to be longer than any tokenizing.
TOKENIZING_PATIENCE = timedelta(days=7)

Corpora = dict[tuple[object, ...], Corpus]
StampedCorpora = dict[tuple[object, ...], tuple[Corpus, str]]
"""Each corpus comes with a stamp of its files, by which another rank can tell that it sees the same ones."""


def require_agreement(hosts: HostGroup, describe: Callable[[PhaseRun], dict[str, Any]], job: PhaseRun) -> None:
    """Have the first rank of each node describe its job, and refuse the job if the descriptions differ."""
    is_first = os.environ.get("LOCAL_RANK", "0") == "0"
    answers = hosts.run_on_all(
        lambda: (f"rank {hosts.rank} ({socket.gethostname()})", describe(job)) if is_first else None
    )
    (first, expected), *others = filter(None, answers)
    for other, found in others:
        raise_if_any(
            f"{key}: must be the same on all nodes, but is {value} for {first} and {found.get(key)} for {other}"
            for key, value in expected.items()
            if found.get(key) != value
        )


def require_same_data(hosts: HostGroup, job: PhaseRun) -> None:
    """Open and tokenize the data, and refuse the job if it differs between nodes.

    Rank 0 opens each corpus for all ranks that see the same files. Only a node with its own copy lists and samples it.
    """
    corpora = job.data.catalog.corpora
    ready = hosts.run_on_rank0(lambda: _stamped(_open_ready_corpora(job)))
    hosts.run_on_all(lambda: _adopt(ready, corpora))
    require_agreement(hosts, describe_data, job)
    tokenized = hosts.run_on_rank0(lambda: _stamped({key: corpora[key] for key in corpora if key not in ready}))
    hosts.run_on_all(lambda: _adopt(tokenized, corpora))


def _open_ready_corpora(job: PhaseRun) -> Corpora:
    """Open the corpora that need no tokenizing. The nodes share that work later."""
    for source, section in job.data.sources:
        reader = job.data.catalog.reader_of(source, section)
        if source.dataset_path and not needs_tokenizing(source, section, job.tokenizer, reader):
            try:
                job.data.catalog.open(source, section, job.spec.config.training.seq_len)
            except UserError as error:
                trained_on = job.checkpoint if section.startswith("training") else None
                raise UserError(*add_recovery_advice(error.problems, trained_on)) from None
    return job.data.catalog.corpora


def _stamped(corpora: Corpora) -> StampedCorpora:
    stamps = {key: corpus.files.stamp() for key, corpus in corpora.items()}
    return {key: (corpora[key], stamp) for key, stamp in stamps.items() if stamp}


def _adopt(offer: StampedCorpora, corpora: Corpora) -> None:
    """Take over each corpus that rank 0 has opened, if this rank sees the same files."""
    with prefixed(f"{socket.gethostname()}: "):
        for key, (corpus, stamp) in offer.items():
            if key not in corpora and corpus.files.stamp() == stamp:
                corpora[key] = corpus


def describe_setup(job: PhaseRun) -> dict[str, Any]:
    """Return the settings, the model's shape, the tokenizer and the checkpoint, which all nodes must share."""
    config = {key: value for key, value in settings(job.spec.config).items() if not key.endswith(LOCATION_KEYS)}
    shape = {f"model.{name}": value for name, value in asdict(job.spec.args).items()}
    saved = job.checkpoint.manifest if job.checkpoint else None
    contents = {
        "model.tokenizer_path": job.tokenizer and f"a tokenizer with digest {job.tokenizer.fingerprint[:16]}",
        "checkpoint.folder": f"at step {saved.step} of run {saved.run_id}" if saved else "without a checkpoint",
        "checkpoint.initial_load_path": "set" if job.spec.config.checkpoint.initial_load_path else "unset",
        "phases": [f"{phase.name} up to step {phase.last_step}" for phase in job.recipe.remaining],
    }
    if job.spec.config.optimizer.name == "Muon" and job.spec.layout.replicate > 1:
        # Each replica orthogonalizes for itself, so kernels that round differently would let their weights drift apart.
        contents[MUON_REPLICAS] = devices.name(devices.local_device())
    return config | shape | contents


def describe_data(job: PhaseRun) -> dict[str, Any]:
    """Return the fingerprints of the data, after tokenizing what the node's cache lacks."""
    with closing(job.training_data()) as data:
        identity = data.identity()
    held_out = job.validation_data()
    return identity | (held_out.identity() if held_out else {})
