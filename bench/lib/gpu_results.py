"""What a GPU run leaves: one archive of logs and JSON, a summary, and the tile table."""

import io
import json
import shutil
import sys
import tarfile
from pathlib import Path

from lib import harness, ladder_ratios, ladder_row
from lib.gpu_jobs import Job
from lib.harness import DEVICE, NULL_GPU, Row

from chvit.files import atomic_write
from chvit_kernels import tiles


class Results:
    """`work` has a folder per job. The three files in `out` are replaced, whole, after every job."""

    def __init__(self, out: Path, work: Path, toy: bool) -> None:
        self.out, self.work, self.failed = out, work, False
        self.caveat = harness.NULL_NOTE if NULL_GPU else "A rehearsal at toy sizes: its figures mean nothing." * toy
        self.archive, self.record = out / "results.tar.gz", work / "jobs.json"
        out.mkdir(parents=True, exist_ok=True)
        if self.archive.exists():  # Parts that ran earlier stay on the page.
            with tarfile.open(self.archive) as archive:
                archive.extractall(work, filter="data")
        self.jobs: dict[str, Row] = json.loads(self.record.read_text()) if self.record.exists() else {}
        self.title, stamp = f"{'Rehearsal: ' * bool(self.caveat)}{harness.machine()['device']}", work / "title.txt"
        if stamp.exists() and stamp.read_text() != self.title:
            sys.exit(
                f"{out} holds the results of {stamp.read_text()!r}, and this is {self.title!r}; name another --out"
            )
        stamp.write_text(self.title)

    def expect(self, jobs: list[Job]) -> None:
        """Drop these jobs' earlier results. If the run is killed, the page says which it did not finish."""
        for job in jobs:
            shutil.rmtree(self.work / job.name, ignore_errors=True)
            self.jobs[job.name] = {"job": job.name, "result": "not finished"}
        self.save()

    def add(self, job: Job, result: str, seconds: float) -> None:
        result = "rehearsed" if NULL_GPU and result == "passed" else result
        self.jobs[job.name] = {"job": job.name, "result": result, "seconds": round(seconds)}
        self.save()
        print(f"{job.name}: {result}", flush=True)
        if result.startswith("FAILED"):
            self.failed, log = True, self.work / job.name / "log.txt"
            print(*(log.read_text(errors="replace").splitlines()[-25:] if log.exists() else []), sep="\n", flush=True)

    def save(self) -> None:
        self.record.write_text(json.dumps(self.jobs, indent=1))
        with atomic_write(self.archive) as draft, tarfile.open(draft, "w:gz") as archive:
            for path in sorted(self.work.rglob("*")):
                if path.is_file() and "partial" not in path.name:  # Other jobs may be replacing their files.
                    self._add(archive, path)
        with atomic_write(self.out / "summary.md") as draft:
            draft.write_text(self.page())
        arch = tiles.arch_of(DEVICE)
        tuned = self.work / "tune" / f"sm_{arch}.json"
        with atomic_write(self.out / tuned.name) as draft:
            draft.write_text(tuned.read_text() if tuned.exists() else json.dumps(tiles.table(arch), indent=1) + "\n")

    def _add(self, archive: tarfile.TarFile, path: Path) -> None:
        content, entry = path.read_bytes(), tarfile.TarInfo(str(path.relative_to(self.work)))
        entry.size, entry.mtime = len(content), path.stat().st_mtime
        archive.addfile(entry, io.BytesIO(content))

    def page(self) -> str:
        found = ((path.parent.name, json.loads(path.read_text())) for path in sorted(self.work.glob("*/*.json")))
        reports = [(job, report) for job, report in found if "targets" in report]
        targets = [{"job": job} | target for job, report in reports for target in report["targets"]]
        skipped = [f"- {job}: {what}: {why}" for job, report in reports for what, why in report["skipped"].items()]
        rows = [row for job in self.jobs for row in ladder_row.saved(self.work / job)]
        targets = [{"job": "the ladder"} | target for target in ladder_ratios.targets(rows)] + targets
        parts = [
            f"# {self.title}",
            self.caveat,
            ", ".join(f"{name} {version}" for name, version in harness.machine()["versions"].items()),
            *(harness.markdown(table) for table in (targets, ladder_ratios.compared(rows)) if table),
            harness.markdown(list(self.jobs.values())),
            "Not run:\n" + "\n".join(skipped) if skipped else "",
        ]
        return "\n\n".join(filter(None, parts)) + "\n"
