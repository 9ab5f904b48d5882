"""This module refuses a run that would train, in any of its phases, on a validation set or on a holdout."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from torchtitan_mini import data
from torchtitan_mini.data.order.resume import is_same_source, open_as_before
from torchtitan_mini.data.order.state import SourceProgress
from torchtitan_mini.data.readers.versions import reader_key
from torchtitan_mini.data.sources.base import TokenSource
from torchtitan_mini.data.sources.corpus import Corpus, holdout_of
from torchtitan_mini.data.sources.corpus_files import needs_tokenizing
from torchtitan_mini.data.sources.kinds import source_key
from torchtitan_mini.data.sources.overlaps import Overlap, find_overlap
from torchtitan_mini.job.held_out import HeldOut
from torchtitan_mini.utils.errors import UserError, raise_if_any


class OpenPhase(NamedTuple):
    """An OpenPhase has the open data of one phase."""

    name: str | None
    """A run without phases has no name here."""
    training: data.TrainingData
    held_out: HeldOut | None


class Use(NamedTuple):
    """A Use is a source in one role: it is trained on, or it is held out."""

    source: TokenSource
    described: str
    is_inherited: bool
    """`is_inherited` is true if the run had the source under an earlier release, which refused no overlap."""
    key: str = ""
    """For held-out data, a problem is reported under this config key."""
    is_holdout: bool = False
    is_past: bool = False
    """`is_past` is true if the run has trained on the source, and its config no longer names it."""


def check_overlaps(phases: Sequence[OpenPhase]) -> list[str]:
    """Refuse every overlap, except those that an earlier release began the run with, which get a warning."""
    present = [use for phase in phases for use in _trained_in(phase)]
    trained = _distinct([*present, *_trained_earlier(phases[0].training, present)])
    holdouts = [
        use._replace(described=f"the holdout of {use.described}", key="validation.holdout", is_holdout=True)
        for use in present
        if isinstance(use.source, Corpus) and use.source.cut < use.source.tokens
    ]
    problems = []
    warnings = []
    for held in [*_distinct([use for phase in phases for use in _sets_of(phase)]), *_distinct(holdouts)]:
        for use in trained:
            overlap = find_overlap(held.source, use.source, held.is_holdout)
            if not overlap:
                continue
            fact = f"{held.described} is also trained on, in {use.described}{_evidence(overlap)}"
            if held.is_inherited and use.is_inherited:
                warnings.append(f"As when this run began, {fact}. Its loss is therefore too optimistic")
            elif use.is_past:
                problems.append(f"{held.key}: {fact}. Hold out only what the run has held out so far, or new data")
            elif held.is_holdout:
                problems.append(f"{held.key}: {fact}. Give each file to one source only, and keep one copy of it")
            else:
                problems.append(
                    f"{held.key}: {fact}. Score other data, or set a part of the training data aside with "
                    "validation.holdout"
                )
    raise_if_any(problems)
    return warnings


def _evidence(overlap: Overlap) -> str:
    if overlap.held == overlap.trained:
        return f": both read {overlap.held}"
    return f": {overlap.held} holds the same as {overlap.trained}"


def _of_phase(phase: OpenPhase) -> str:
    return f" of the phase {phase.name!r}" if phase.name else ""


def _trained_in(phase: OpenPhase) -> Iterator[Use]:
    training = phase.training
    for index, name in training.names.items():
        key = reader_key(training.history[-1].progress[index].config, "training")
        yield Use(training.sources[index], name + _of_phase(phase), key in training.catalog.readers)


def _sets_of(phase: OpenPhase) -> Iterator[Use]:
    if not phase.held_out:
        return
    for name, held in phase.held_out.sets.items():
        if not held.is_holdout:
            is_inherited = reader_key(held.config, held.section) in phase.training.catalog.readers
            described = f"the set {name}{_of_phase(phase)}"
            yield Use(held.source, described, is_inherited, source_key(held.config, held.section))


def _trained_earlier(training: data.TrainingData, present: list[Use]) -> Iterator[Use]:
    """Yield the sources that have left the mix, as far as they can still be opened without tokenizing."""
    entries: dict[str, SourceProgress] = {}
    for segment in training.history:
        entries |= {entry.identities[0]: entry for entry in segment.progress if entry.weight}
    for entry in entries.values():
        if any(is_same_source(entry, use.source) for use in present):
            continue
        catalog = replace(training.catalog, holdout=holdout_of(entry.identities[0]), corpora={})
        config = entry.config
        with suppress(UserError):  # The source may be gone, or its store may be down, and the run does not need it.
            if config.dataset_path and needs_tokenizing(config, "training", catalog.tokenizer, entry.reader):
                continue
            source = open_as_before(catalog, config, "training", entry.seq_len, entry)
            if source:
                is_inherited = reader_key(config, "training") in catalog.readers
                yield Use(source, f"{source.name}, which this run has had", is_inherited, is_past=True)


def _distinct(uses: list[Use]) -> list[Use]:
    """Keep the first use of each source, since phases mostly repeat theirs."""
    first: dict[tuple[str, bool], Use] = {}
    for use in uses:
        first.setdefault((use.source.identities[0], use.is_inherited), use)
    return list(first.values())
