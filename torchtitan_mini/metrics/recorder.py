"""Writes a run's config and metrics under its dump folder. Only one rank has files."""

import itertools
import json
import logging
import math
import time
from pathlib import Path
from typing import Any

from torchtitan_mini.config.schema import MetricsConfig
from torchtitan_mini.metrics.formats import console_line, json_object, scalars
from torchtitan_mini.metrics.meter import Report

log = logging.getLogger(__name__)


class Recorder:
    def __init__(self, folder: Path, config: MetricsConfig, resolved_toml: str, writes_files: bool) -> None:
        self._lines = folder / "metrics.jsonl" if writes_files else None
        self._tensorboard = None
        if not writes_files:
            return
        folder.mkdir(parents=True, exist_ok=True)
        _set_aside([folder / "metrics.jsonl", folder / "config.toml"])
        (folder / "config.toml").write_text(resolved_toml, encoding="utf-8")
        if config.enable_tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._tensorboard = SummaryWriter(folder / config.save_tb_folder / time.strftime("%Y%m%d-%H%M%S"))

    def training(self, report: Report) -> None:
        log.info(console_line(report))
        self._write(json_object(report), scalars(report))

    def validation(self, step: int, loss: float) -> None:
        log.info(f"validate step: {step:2}  loss: {loss:7.4f}")
        self._write({"step": step, "val_loss": loss}, {"validation_metrics/loss": loss})

    def close(self) -> None:
        if self._tensorboard:
            self._tensorboard.close()

    def _write(self, line: dict[str, Any], tagged: dict[str, float]) -> None:
        if self._lines:
            # JSON has no NaN.
            line = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}
            with self._lines.open("a", encoding="utf-8") as file:
                print(json.dumps(line), file=file)
        if self._tensorboard:
            for tag, value in tagged.items():
                self._tensorboard.add_scalar(tag, value, line["step"])
            self._tensorboard.flush()


def _set_aside(files: list[Path]) -> None:
    """Keep an earlier run's files under the first number that is free: metrics.1.jsonl, config.1.toml."""
    for number in itertools.count(1):
        renamed = {file: file.with_suffix(f".{number}{file.suffix}") for file in files}
        if not any(target.exists() for target in renamed.values()):
            break
    for file, target in renamed.items():
        if file.exists():
            file.rename(target)
