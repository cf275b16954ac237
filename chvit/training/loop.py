"""The run loop: steps, epochs and checkpoints, for any objective and in any number of processes."""

import logging
import math
import os
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from chvit.data.batch import Batch
from chvit.data.loader import EvaluationBatches, TrainingBatches, load
from chvit.data.progress import progress_bar
from chvit.data.splits import TRAIN, VAL
from chvit.devices import autocast, autocast_dtype, device_type, is_first_process
from chvit.errors import InputError
from chvit.runs.schedules import Progress, cosine, learning_rate
from chvit.step import Part, Step, adamw
from chvit.training import hardware
from chvit.training.checkpoint import LoopState, load_checkpoint, save_checkpoint
from chvit.training.objectives.base import Objective
from chvit.training.prepare import TrainingData
from chvit.training.reporting import Reporter, make_logger

log = logging.getLogger("chvit")

_GPU_STEPS_PER_CHECK = 20  # reading the loss makes the host wait for the device


def fit(
    objective: Objective, data: TrainingData[Any], loggers: Sequence[Any] = (), callbacks: Sequence[Any] = ()
) -> None:
    """Train to the end of the schedule, from the run's checkpoint if it resumes.

    `loggers` are Lightning's. A callback may have `on_train_batch_end(objective, progress)` and
    `on_train_epoch_end(objective, metrics)`.
    """
    run, fingerprint = data.run, data.images.fingerprint()
    run.check_data(fingerprint)
    fabric = hardware.make_fabric(data.config)
    if data.config.logger is not None and is_first_process():
        loggers = [*loggers, make_logger(data.config, run.path)]
    on_gpu = device_type(data.config.accelerator) == "cuda"
    speed = hardware.Speed.choose(data.config, run, objective.model.backbone.untraceable, on_gpu)
    if speed.compile:
        log.info("Compiling the step, which can take minutes. --no-compile starts at once, and trains more slowly.")
    if speed.cuda_graph and hardware.topology(data.config) != (1, 1):
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"  # as PyTorch's notes ask, before DDP is captured
    fabric.launch()  # the ranks meet here, so each has looked at the folder before rank 0 writes to it
    with ExitStack() as stack:
        if fabric.is_global_zero:
            record = {"data": fingerprint, "table": data.images.table_digest}
            stack.enter_context(run.writing(data.config, data.images, data.manifest, **record))
        fabric.barrier()
        status = "failed"
        try:
            loop = _Loop(fabric, objective, speed, data, loggers, callbacks)
            with hardware.advising(data.config):
                loop.train()
            status = "success"
        finally:
            for logger in loggers if fabric.is_global_zero else ():
                logger.finalize(status)
        fabric.barrier()


class _Loop:
    def __init__(
        self,
        fabric: Any,
        objective: Objective,
        speed: hardware.Speed,
        data: TrainingData[Any],
        loggers: Sequence[Any],
        callbacks: Sequence[Any],
    ) -> None:
        self.fabric, self.data, self.run, self.callbacks = fabric, data, data.run, callbacks
        self.config = config = data.config
        self.device: torch.device = fabric.device
        if fabric.world_size > 1 and self.device.type == "cuda":
            objective = nn.SyncBatchNorm.convert_sync_batchnorm(objective)
        self.objective = objective.to(self.device)
        self.optimizer = adamw(objective)
        self.state = LoopState()
        if self.run.resume and self.run.checkpoint.exists():
            self.state = load_checkpoint(self.run.checkpoint, objective, self.optimizer)
        self.step = Step(
            objective,
            self.optimizer,
            autocast=autocast_dtype(config.precision, self.device),
            max_grad_norm=config.clip_grad,
            compile=speed.compile,
            cuda_graph=speed.cuda_graph,
            varying=not speed.static,
            ranks=fabric.world_size,
        )
        rows = data.images.rows_of(TRAIN)
        self.batches = TrainingBatches(
            data.images,
            rows,
            data.framing,
            min(config.batch_size, len(rows) * config.repeats),
            None if config.hcs == "none" else config.hcs,
            config.seed,
            config.repeats,
            config.accumulate,
            fabric.global_rank,
            fabric.world_size,
            padded=speed.static,
            max_channels=config.max_channels,
            reads_undrawn=objective.reads_undrawn,
        )
        self.reporter = Reporter(objective, data, loggers) if fabric.is_global_zero else None
        self.workers = hardware.loader_workers(config, self.device)
        self.unread: dict[str, Tensor] = {}  # sums of metrics that are still on the device
        self.described = self.stopping = False
        self.step_done = torch.cuda.Event() if self.device.type == "cuda" else None
        self.saved_step = self.state.step
        self.saved_at = self.timed_at = time.monotonic()

    @property
    def progress(self) -> Progress:
        return Progress(self.state.step, self.batches.steps_per_epoch, self.config.epochs)

    def train(self) -> None:
        per_epoch, total, parts = self.batches.steps_per_epoch, self.progress.total, self.config.accumulate
        steps_per_check = _GPU_STEPS_PER_CHECK if self.device.type == "cuda" else 1
        if self.state.step:
            log.info(f"Resuming at step {self.state.step:,} of {total:,}.")
        batches = load(self.batches, range(self.state.step * parts, total * parts), self.workers, self.device)
        self.objective.train()
        shown = self.config.progress and self.fabric.is_global_zero
        with hardware.asked_to_stop() as self.terminated, closing(batches), progress_bar(shown) as bar:
            task = bar.add_task("Training", total=total, completed=self.state.step)
            while self.state.step < total:
                self._step(batches)
                bar.advance(task)
                done = (self.state.step - 1) % per_epoch + 1
                if done == per_epoch:
                    self._end_epoch()
                elif done % steps_per_check == 0:
                    if self._read_metrics():
                        self._checkpoint()
                    epoch, loss = math.ceil(self.progress.epoch), self.state.sums["loss"] / done
                    bar.update(task, description=f"Epoch {epoch}/{self.config.epochs}, loss {loss:.4f}")
                if self.stopping and self.state.step < total:
                    self._stop()
        if self.reporter:
            self.reporter.finish(self.state)

    def _step(self, batches: Iterator[Batch]) -> None:
        config, progress, objective = self.config, self.progress, self.objective
        self.lr = learning_rate(progress, config.lr, config.min_lr, config.warmup_epochs)
        decayed, spared = self.optimizer.param_groups
        decayed["lr"] = spared["lr"] = self.lr
        decayed["weight_decay"] = cosine(config.weight_decay, config.final_weight_decay, progress.fraction)
        fetched = self._fetch(batches)
        self._seed(progress.step, self.fabric.global_rank)
        parts = [Part(batch.share, objective.prepare(batch, progress)) for batch in fetched]
        outputs = self.step.run(parts, objective.frozen(progress))  # The objective's `forward` gives the loss.
        objective.after_step(outputs, progress)
        if self.step_done is not None:
            self.step_done.record()
        for name, value in outputs.items():
            if value.dim() == 0:
                self.unread[name] = self.unread.get(name, 0) + value.double()
        self.state.step += 1
        if not self.described and (self.step.settled or self.state.step == progress.total):
            # On one rank alone, since ranks need not settle in the same step. They get equal shares of the tokens.
            tokens = round(sum(map(objective.tokens, fetched)) / sum(batch.share for batch in fetched))
            self.described = True
            if self.reporter:
                self.reporter.describe(self.step, tokens)
        self._call("on_train_batch_end", self.progress)

    def _fetch(self, batches: Iterator[Batch]) -> list[Batch]:
        """The step's parts. The wait for them counts only if the device has run out of work by its end."""
        started = time.monotonic()
        fetched = [next(batches) for _ in range(self.config.accumulate)]
        if self.step_done is None or self.step_done.query():
            self.state.waited += time.monotonic() - started
        return fetched

    def _seed(self, step: int, rank: int) -> None:
        """Dropout and the like draw from the global generators."""
        seed = int(np.random.SeedSequence([self.config.seed, 4, step, rank]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _read_metrics(self) -> bool:
        """Add up the ranks' metrics, and stop if the loss is not finite. Returns whether a checkpoint is due."""
        now = time.monotonic()
        due = self.fabric.is_global_zero and now - self.saved_at >= self.config.checkpoint_seconds
        votes = [self.unread["loss"].new_full((), float(vote)) for vote in (due, self.terminated.is_set())]
        *sums, saves, stops = self._sum_over_ranks(torch.stack([*self.unread.values(), *votes])).tolist()
        self.stopping = stops > 0
        for name, value in zip(self.unread, sums, strict=True):
            self.state.sums[name] = self.state.sums.get(name, 0.0) + value
        self.unread = {}
        now = time.monotonic()
        self.state.seconds, self.timed_at = self.state.seconds + now - self.timed_at, now
        if not math.isfinite(self.state.sums["loss"]):
            self._diverge("the loss")
        return saves > 0 or self.stopping

    def _sum_over_ranks(self, values: Tensor) -> Tensor:
        return self.fabric.all_reduce(values.to(self.device), reduce_op="sum")

    def _end_epoch(self) -> None:
        self._read_metrics()
        state, per_epoch = self.state, self.batches.steps_per_epoch
        row = {"epoch": state.step // per_epoch, "step": state.step, "lr": self.lr}
        row |= {f"train_{name}": value / per_epoch for name, value in state.sums.items()}
        scores = self._validate()
        baseline = scores.pop("baseline", None)
        row |= {f"val_{name}": value for name, value in scores.items()}
        row["images_per_second"] = per_epoch * self.batches.batch_size / state.seconds
        row["data_wait"] = state.waited / state.seconds
        if not math.isfinite(scores.get("loss", scores.get("label_loss", 0.0))):
            self._diverge("the validation loss")
        state.history.append(row)
        if self.reporter:
            self.reporter.keep_if_best(state, baseline)
        state.sums, state.seconds, state.waited = {}, 0.0, 0.0
        self._checkpoint()
        if self.reporter:
            self.reporter.log_epoch(row)
        self._call("on_train_epoch_end", row)
        self.timed_at = time.monotonic()

    def _validate(self) -> dict[str, float]:
        rows, ranks = self.data.images.rows_of(VAL), self.fabric.world_size
        if not len(rows):
            return {}
        mine = rows[self.fabric.global_rank :: ranks]  # no row is repeated to even the ranks out
        size = max(1, self.batches.batch_size // (ranks * self.config.accumulate))
        if self.config.max_channels:  # Validation has all channels, and must fit where a step does.
            size = max(1, min(size, size * self.config.max_channels // len(self.data.images.channels)))
        batches = EvaluationBatches(self.data.images, mine if len(mine) else rows[:1], self.data.framing, size)
        workers = self.workers if len(batches) > 2 * self.workers else 0
        self.objective.eval()
        with torch.no_grad(), autocast(self.config.precision, self.device):
            tally = sum(self.objective.tally(b) for b in load(batches, range(len(batches)), workers, self.device))
        self.objective.train()
        assert isinstance(tally, Tensor)
        return self.objective.scores(self._sum_over_ranks(tally * bool(len(mine))).cpu())

    def _checkpoint(self) -> None:
        broken = torch.stack([~value.isfinite().all() for value in self.objective.state_dict().values()]).any()
        if self._sum_over_ranks(broken.double()).item():
            self._diverge("a weight")
        if self.reporter:
            save_checkpoint(self.run.checkpoint, self.objective, self.optimizer, self.state)
            self.reporter.publish(self.state.history)
        self.saved_step, self.saved_at = self.state.step, time.monotonic()

    def _stop(self) -> NoReturn:
        """After SIGTERM, once the checkpoint is written."""
        self.fabric.barrier()
        log.warning(f"Stopped by SIGTERM. Step {self.saved_step:,} is saved; --resume goes on from there.")
        raise SystemExit(128 + signal.SIGTERM if self.fabric.is_global_zero else 0)

    def _diverge(self, what: str) -> NoReturn:
        if not self.fabric.is_global_zero:
            raise SystemExit(0)  # rank 0 reports, and its status is the run's; a failure here would cut it short
        self.run.update_record(status="diverged")
        kept = f"the checkpoint of step {self.saved_step:,} is kept" if self.saved_step else "no checkpoint was due yet"
        raise InputError(
            f"{what} turned NaN or infinite by step {self.state.step:,}, so the run stopped; {kept}. Pass --resume "
            f"with an --lr below {self.config.lr:g}, or with --clip-grad 1"
        )

    def _call(self, hook: str, detail: object) -> None:
        for callback in self.callbacks:
            if hasattr(callback, hook):
                getattr(callback, hook)(self.objective, detail)
