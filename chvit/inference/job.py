"""A pass over a manifest that can be cut into shards, shared by processes, and resumed.

Results wait in the folder `<out>.unfinished`. The rows are divided into a lane for each process. A process does its own
lane, then waits for each of the others and does what is left of it. So any one that survives finishes the job.
"""

import hashlib
import logging
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from chvit.data.progress import progress_bar
from chvit.data.tables.manifest import Row, Skip
from chvit.data.tables.writers import write_csv
from chvit.devices import autocast_dtype
from chvit.errors import InputError
from chvit.files import stamp
from chvit.inference.config import TableConfig
from chvit.inference.pieces import FORMAT_VERSION, Pieces, PieceWriter, Results, Skipped, are_untouched
from chvit.inference.processes import Team
from chvit.inference.reader import Item
from chvit.inference.runner import Runner
from chvit.runs.folder import fixed_options, lock_alone
from chvit.runs.receipt import Receipt

log = logging.getLogger("chvit")

Work = Callable[[Iterable[Row], Skip | None], Iterator[Results]]
Finish = Callable[[Path, Iterator[Results]], None]  # writes the output to this path
_MARKER = "unfinished.txt"
_NOTE = "chvit keeps the finished rows of a job here. The same command goes on from them.\n"


def parse_shard(shard: str | None) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", "0/1" if shard is None else shard)
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"--shard is {shard!r}; it must be I/N, with I from 0 to N - 1, as 0/8")
    return int(match[1]), int(match[2])


def share_of(rows: range, index: int, count: int) -> range:
    return rows[index * len(rows) // count : (index + 1) * len(rows) // count]


class Job:
    """Make it before the model is loaded, so that it notices a table that another process finishes meanwhile."""

    def __init__(self, out: Path, config: TableConfig, call: tuple[Any, ...]) -> None:
        self.out, self.config, self._call = out, config, call
        self.team, self._shard = Team.find(config.devices), parse_shard(config.shard)
        self.folder, self._as_found = out.with_name(f"{out.name}.unfinished"), stamp(out)
        self._receipt, self._skipped = Receipt(out, call[0].__name__), out.with_name(f"{out.name}.skipped.csv")
        self._receipt.check(out)
        is_own = (self.folder / _MARKER).exists() or not any(file.suffix != ".lock" for file in self.folder.glob("*"))
        if self.folder.is_file() or not is_own:
            raise InputError(f"the job needs the folder {self.folder}, which chvit did not make; name another --out")

    def open(self, runner: Runner, rows: range | None = None) -> Path:
        """Returns a folder for further files of this job. `rows` are those to do, if not the shard's."""
        self._runner, runner.device = runner, self.team.device(runner.device)
        self._rows = rows or share_of(range(1, runner.manifest.count() + 1), *self._shard)
        # Without --skip-bad, a missing file stops the job here, before any work.
        self._pieces = Pieces(self.folder, _key(runner), runner.manifest, self._rows, runner.reader.skip)
        return self.folder / self._pieces.key

    def digest(self, item: Item) -> str:
        """Stands for the row and its files as they are now."""
        others = zlib.crc32(stamp(*item.info.touched).encode())
        return f"{self._pieces.digest(range(item.row.number, item.row.number + 1))}{others:08x}"

    def run(self, description: str, work: Work, finish: Finish, expand: bool = True) -> int:
        """Returns the number of rows that `finish` got; 0 where another process has finished."""
        identity = [self._pieces.key, list(self._shard), self._pieces.digest(self._rows)]
        if self.config.resume and (count := self._finished_rows(identity)) is not None:
            log.info(f"{self.out} is finished already.")
            return count
        lanes = [share_of(self._rows, rank, self.team.size) for rank in range(self.team.size)]
        lanes = lanes[self.team.rank :] + lanes[: self.team.rank]
        with ExitStack() as stack:
            self._claim(stack)
            try:
                with self._runner.running(self._rows), self.team.helpers(self._call):
                    for lane in lanes[:1] if self.team.is_helper else lanes:
                        self._do_lane(lane, description, work, expand)
                if self.team.is_helper:
                    return 0
                with FileLock(self.folder / "table.lock"):
                    count = 0 if self._is_finished() else self._finish(finish, identity)
            except BaseException as error:
                if not (isinstance(error, FileNotFoundError) and self._is_finished()):  # Its folder has just gone.
                    self._say_what_is_kept()
                    raise
                count = 0
            shutil.rmtree(self.folder, ignore_errors=True)
        return count

    def _finished_rows(self, identity: list[Any]) -> int | None:
        note = self._receipt.note_on(self.out) or {}
        if note.get("job", identity)[:2] != identity[:2]:
            raise InputError(
                f"{self.out} is the finished table of another shard, model or options; name another --out, or leave "
                "out --resume to replace it"
            )
        return note["rows"] if note.get("job") == identity and are_untouched(note.get("touched", {})) else None

    def _claim(self, stack: ExitStack) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        if not (self.team.is_launched or self.team.is_helper):
            stack.callback(lock_alone(self.folder / "job.lock", f"writing {self.out}").release)
        if self.config.resume and self._pieces.has_others():
            raise InputError(
                f"{self.folder} holds the work of another model, other options or other statistics; repeat that "
                "command, or leave out --resume to do this one"
            )
        if done := self._done():
            log.info(f"Resuming with {done:,} of {len(self._rows):,} row(s) done.")
        (self.folder / _MARKER).write_text(_NOTE)

    def _done(self) -> int:
        return sum(len(rows) for rows, piece in self._pieces.cover(self._rows) if piece)

    def _is_finished(self) -> bool:
        return self.team.is_launched and stamp(self.out) != self._as_found

    def _do_lane(self, lane: range, description: str, work: Work, expand: bool) -> None:
        manifest, shown = self._runner.manifest, self.config.progress and self.team.rank == 0
        with FileLock(self.folder / f"{lane.start}-{lane.stop}.lock"):
            gaps = [rows for rows, piece in self._pieces.cover(lane) if piece is None]
            if not gaps or self._is_finished():
                return
            with progress_bar(shown and len(lane) > 1) as bar:
                task = bar.add_task(description, total=len(lane))
                for gap in gaps:
                    writer = PieceWriter(self._pieces, gap.start)
                    self._runner.reader.note = writer.note
                    skip = writer.skip if self.config.skip_bad else None
                    try:
                        for results in work(manifest.rows(manifest.records(gap), skip, expand), skip):
                            writer.add(results)
                            bar.update(task, completed=results.numbers[-1] + 1 - lane.start)
                    except (InputError, KeyboardInterrupt, SystemExit):
                        writer.save()
                        raise
                    writer.save(gap.stop)

    def _finish(self, finish: Finish, identity: list[Any]) -> int:
        manifest, count = self._runner.manifest, 0
        skipped: list[Skipped] = []

        def results() -> Iterator[Results]:
            nonlocal count
            for own, bad in self._pieces.read(self._rows):
                count += len(own.numbers)
                skipped.extend(bad)
                yield from [own] * bool(len(own.numbers))
            if not count and self._shard[1] == 1:
                shutil.rmtree(self.folder)
                cause = f"row {skipped[0].number}: {skipped[0].reason}" if skipped else "its `objects` are blank"
                raise InputError(f"no row of {manifest.path} gave a result; {cause}")
            if skipped:
                rows = ([number, reason, *cells[: len(manifest.columns)]] for number, reason, cells in skipped)
                write_csv(self._skipped, [["row", "reason", *manifest.columns], *rows])
                log.warning(f"{len(skipped):,} row(s) could not be read; {self._skipped} lists them.")
            else:
                self._skipped.unlink(missing_ok=True)

        note: dict[str, Any] = {}
        with self._receipt.writing(self.out, note) as draft:
            finish(draft, results())
            if self.config.resume and not skipped:  # so that a job array can be sent again, to redo what is missing
                note |= {"job": identity, "rows": count, "touched": self._pieces.touched(self._rows)}
        return count

    def _say_what_is_kept(self) -> None:
        if any(self.folder.rglob("[0-9a-f]*.npz")):
            log.warning(
                f"What was done is kept in {self.folder}. The same command goes on from there, and "
                "with --skip-bad it passes over rows that cannot be read."
            )
        elif not (self.team.is_launched or self.team.is_helper):
            shutil.rmtree(self.folder, ignore_errors=True)


def _key(runner: Runner) -> str:
    """A hash of all that a row's result depends on, besides the row itself."""
    model, config = runner.model, runner.config
    weights = [
        zlib.crc32(value.cpu().contiguous().view(-1).view(torch.uint8).numpy())
        for value in model.state_dict().values()  # type: ignore[arg-type]
    ]
    settings = model.backbone.config, model.channel_names, model.class_names, model.reading.stored(), runner.framing
    options = fixed_options(config), autocast_dtype(config.precision, runner.device), runner.normalisation.identity()
    parts = FORMAT_VERSION, options, weights, settings, runner.manifest.columns
    return hashlib.blake2b(repr(parts).encode(errors="replace"), digest_size=8).hexdigest()
