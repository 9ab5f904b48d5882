"""This module checks and prepares a run on one node, and then starts that node's ranks."""

import importlib
import logging
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from torchtitan_mini.config.schema import Config
from torchtitan_mini.launch.pins import pin_code, require_pinned_code
from torchtitan_mini.launch.restarts import require_restartable, retry_during_outages
from torchtitan_mini.metrics.run_folder import RunFolder
from torchtitan_mini.runtime import inherited
from torchtitan_mini.runtime.inherited import RestartState
from torchtitan_mini.utils.console import shown_ranks
from torchtitan_mini.utils.errors import Problem, UserError

if TYPE_CHECKING:  # These import torch, which has to wait for _import_torch_quietly.
    from torchtitan_mini.job.plan import PhaseRun, Resources, RunPlan
    from torchtitan_mini.launch.nodes import Nodes

log = logging.getLogger(__name__)


def run_node(config: Config, problems: Sequence[Problem | str] = ()) -> int:
    """Run the pinned config on the ranks and nodes that NGPU and NNODES name, and return the exit status.

    The function takes over the process: it installs signal handlers, and a restart calls exec.
    """
    RestartState.present().pass_on()
    require_pinned_code()
    return retry_during_outages(lambda: _check_and_launch(config, problems))


def _check_and_launch(config: Config, problems: Sequence[Problem | str]) -> int:
    _import_torch_quietly()
    from torchtitan_mini.job.plan import Resources
    from torchtitan_mini.job.prepare import prepare, prepare_weights
    from torchtitan_mini.launch.lock import require_free_folders
    from torchtitan_mini.launch.nodes import GONE_SECONDS
    from torchtitan_mini.runtime import device as devices

    ranks = _ranks_on_node()
    nodes = _nodes()
    plan = _resolve(config, Resources(ranks * nodes.count, ranks), problems)
    config = plan.current.spec.config
    require_restartable(config, has_launcher=True)
    pin_code([phase.config for phase in plan.current.recipe.remaining])
    if nodes.own == 0:
        require_free_folders(config)
    if plan.current.spec.model.class_name and not plan.current.is_finished:
        from torchtitan_mini.launch.declarations import verify_declarations

        verify_declarations(plan.specs)
    if nodes.count > 1:
        # The ranks tokenize after the rendezvous, so that a node with much to tokenize does not miss it.
        prepare_weights(plan)
        patience = max(config.comm.train_timeout_seconds, GONE_SECONDS) if config.job.max_restarts else math.inf
        nodes.meet(config.comm.init_timeout_seconds, patience)
    else:
        plan, notes = prepare(plan)
        if _has_finished(plan.current):
            return 0
        # With these notes, rank 0 need not open and compare all of the data again.
        inherited.put("checked_data", {"step": plan.current.steps_taken, "notes": notes})

    # The import of torchrun would delay the errors above.
    from torchtitan_mini.launch.launcher import launch

    for name, value in devices.process_environment(ranks).items():
        os.environ.setdefault(name, value)
    return launch(ranks, nodes, config)


def _resolve(config: Config, resources: "Resources", problems: Sequence[Problem | str]) -> "RunPlan":
    from torchtitan_mini.job.machine import DoesNotFit
    from torchtitan_mini.job.resolve import resolve_run
    from torchtitan_mini.runtime import device as devices

    try:
        return resolve_run(config, resources, problems)
    except DoesNotFit as error:
        checkpointing = error.spec.config.activation_checkpoint
        if checkpointing.mode == "auto" and checkpointing.is_mode_written:
            from torchtitan_mini.planner.auto import choose_or_refuse

            # The planner's refusal counts the activations too, and names a layout that fits.
            choose_or_refuse(error.spec, devices.own_card(resources.ranks_on_node))
        raise


def _has_finished(run: "PhaseRun") -> bool:
    """Return whether the run has finished with a valid checkpoint, and log that if so."""
    from torchtitan_mini.checkpoint.manifest import CorruptCheckpointError

    if run.checkpoint and run.is_finished:
        with suppress(CorruptCheckpointError):  # The ranks then set it aside, and resume from an earlier one.
            run.checkpoint.verify()
            log.info(run.finished_note())
            RunFolder(run.spec.config.dump_folder).record_completion()
            return True
    return False


def _import_torch_quietly() -> None:
    """Keep torch's store from logging a C++ stack whenever another node is late. The ranks keep their own level."""
    if "TORCH_CPP_LOG_LEVEL" not in os.environ:
        os.environ["TORCH_CPP_LOG_LEVEL"] = "FATAL"
        importlib.import_module("torch")
        del os.environ["TORCH_CPP_LOG_LEVEL"]


def _ranks_on_node() -> int:
    from torchtitan_mini.runtime import device as devices

    ranks = _number("NGPU", devices.gpu_count() or 1, least=1)
    absent = shown_ranks() - set(range(ranks))
    if absent:
        raise UserError(f"LOG_RANK: this node has no rank {min(absent)}, since NGPU is {ranks}")
    return ranks


def _nodes() -> "Nodes":
    """Read the number of nodes, this node's number and the address of node 0 from the environment."""
    from torchtitan_mini.launch.nodes import Nodes

    count = _number("NNODES", 1, least=1)
    own = _number("NODE_RANK", 0, least=0)
    if count == 1:
        if own:
            raise UserError("NODE_RANK: is above 0, but NNODES is 1. Set NNODES, or unset NODE_RANK")
        return Nodes()
    missing = [name for name in ("NODE_RANK", "MASTER_ADDR") if not os.environ.get(name)]
    if missing:
        raise UserError(f"NNODES: {count} nodes also need {' and '.join(missing)}")
    if own >= count:
        raise UserError(f"NODE_RANK: should be below NNODES, which is {count}, not {own}")
    port = _number("MASTER_PORT", 29500, least=1)
    if port >= 2**16:
        raise UserError(f"MASTER_PORT: should be below 65536, not {port}")
    return Nodes(count, own, os.environ["MASTER_ADDR"], port)


def _number(variable: str, default: int, least: int) -> int:
    text = os.environ.get(variable) or str(default)
    if not text.isdecimal() or int(text) < least:
        raise UserError(f"{variable}: should be a whole number from {least} up, not {text!r}")
    return int(text)
