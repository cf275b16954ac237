"""What a run shows its user: its models, metrics and pictures in the folder, its log, and Lightning's loggers."""

import importlib
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from chvit.data.loader import make_batch
from chvit.data.splits import TRAIN, VAL
from chvit.errors import InputError, MissingExtraError, require
from chvit.runs import report
from chvit.step import Step
from chvit.training.checkpoint import LoopState
from chvit.training.config import RunConfig
from chvit.training.objectives.base import Objective
from chvit.training.prepare import TrainingData

log = logging.getLogger("chvit")

_SECONDS_PER_PLOT = 30
_LEAST_GAIN = 0.01  # over the baseline, for a run to count as having learnt
_IMAGES_DRAWN = 4
_LOGGERS = {
    "tensorboard": "TensorBoardLogger",
    "wandb": "WandbLogger",
    "mlflow": "MLFlowLogger",
    "comet": "CometLogger",
    "csv": "CSVLogger",
}


def make_logger(config: RunConfig, folder: Path) -> Any:
    """The Lightning logger that `--logger` names, writing under `folder` unless its keywords say otherwise."""
    assert config.logger is not None
    base = require("lightning.fabric.loggers", "train").Logger
    keywords = dict(config.logger_args or {})
    if (short := _LOGGERS.get(config.logger.lower())) is not None:
        module, name = "lightning.pytorch.loggers", short
        keywords.setdefault("offline_directory" if short == "CometLogger" else "save_dir", str(folder))
    else:
        module, _, name = config.logger.rpartition(".")
    try:
        kind = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError):
        kind = None
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise InputError(
            f"--logger is {config.logger!r}; it must be one of {', '.join(_LOGGERS)}, or a Lightning logger's "
            "import path"
        )
    try:
        return kind(**keywords)
    except ImportError as error:
        raise MissingExtraError(f"--logger {config.logger} needs its own package: {error}") from None
    except TypeError as error:
        raise InputError(f"--logger-args do not suit {name}: {error}") from None


class Reporter:
    """Only the first process has one."""

    def __init__(self, objective: Objective, data: TrainingData[Any], loggers: Sequence[Any]) -> None:
        self.objective, self.data, self.run, self.loggers = objective, data, data.run, loggers
        self.keeps_best = objective.metric is not None and VAL in data.images.splits and self.run.claim(self.run.best)
        self.draws = objective.picture is not None and self.run.claim(self.run.path / objective.picture)
        self.plotted_at = time.monotonic()
        for logger in loggers:
            logger.log_hyperparams(asdict(data.config))

    def describe(self, step: Step, tokens: int) -> None:
        """Log what the step uses, and note it in the run's record."""
        backends = {op: sorted(names) for op, names in sorted(step.backends.items())}
        uses = {"compiled": step.compiled, "captured": step.captured}
        facts = [f"{'' if on else 'not '}{what}" for what, on in uses.items()]
        facts += [f"{tokens:,} tokens"] * bool(tokens)
        listed = "; ".join(f"{op} {' and '.join(names)}" for op, names in backends.items())
        log.info(f"Each step: {', '.join(facts)}. Backends: {listed or 'those of PyTorch'}.")
        self.run.update_record(
            step=uses | {"backends": backends, "tokens": tokens, "pixels": self.objective.pipeline.route}
        )

    def keep_if_best(self, state: LoopState, baseline: float | None) -> None:
        """Before the checkpoint: a run that is killed between the two repeats this epoch, and writes the file again."""
        metric, best = self.objective.metric, state.best
        if not math.isfinite(score := state.history[-1].get(f"val_{metric}", math.nan)):
            return
        if best is None or (score <= best["score"] if metric == "loss" else score >= best["score"]):
            state.best = {"metric": metric, "score": score, "epoch": len(state.history), "baseline": baseline}
            if self.keeps_best:
                self.objective.model.save(self.run.best)

    def log_epoch(self, row: dict[str, float]) -> None:
        log.info(report.epoch_line(row, self.data.config.epochs))
        for logger in self.loggers:
            logger.log_metrics({name: value for name, value in row.items() if name != "step"}, step=row["step"])
            logger.save()

    def publish(self, history: report.History, is_last: bool = False) -> None:
        """Write the model and the metrics; and the pictures, unless they were drawn a moment ago."""
        self.objective.model.save(self.run.model)
        if history:
            report.write_metrics(self.run.metrics, history)
            if is_last or time.monotonic() - self.plotted_at > _SECONDS_PER_PLOT:
                report.plot_curves(self.run.curves, history)
                if self.draws:
                    self._draw(self.run.path / str(self.objective.picture))
                self.plotted_at = time.monotonic()

    def finish(self, state: LoopState) -> None:
        self.publish(state.history, is_last=True)  # a kill may have come between the last checkpoint and these files
        self.run.update_record(status="finished", best=state.best)
        if best := state.best:
            log.info(report.summary(best, state.history))
            if best["baseline"] is not None and best["score"] <= best["baseline"] + _LEAST_GAIN:
                log.warning("The model is no better than that constant answer. Check the labels, or train for longer.")
        also = f", and the best one in {self.run.best.name}" if self.keeps_best and best else ""
        log.info(f"The model is in {self.run.model}{also}.")

    @torch.no_grad()
    def _draw(self, path: Path) -> None:
        images = self.data.images
        rows = images.rows_of(VAL if VAL in images.splits else TRAIN)
        rows = rows[:: math.ceil(len(rows) / _IMAGES_DRAWN)]
        keep = images.available(rows)
        keep &= keep.cumsum(1) <= (self.data.config.max_channels or keep.shape[1])
        batch = make_batch(images, rows, self.data.framing, keep).to(next(self.objective.parameters()).device)
        self.objective.eval().draw(batch, path)
        self.objective.train()
