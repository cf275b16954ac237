"""Which files chvit wrote. A command replaces one only while it is as that command left it."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from chvit import migrations
from chvit.errors import InputError
from chvit.files import atomic_write


class Receipt:
    """A hidden file beside a command's `output`, with a note for each file that was written there, by its checksum.

    Going by content, it still holds after the folder has been copied or moved.
    """

    def __init__(self, output: Path, command: str) -> None:
        self.output, self.command, self._path = output, command, output.with_name(f".{output.name}.done")

    def _notes(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._path.read_bytes()).items())
        except (OSError, ValueError, AttributeError):
            return {}

    def note_on(self, file: Path) -> dict[str, Any] | None:
        """None unless this command wrote the file, and it has not changed since."""
        if not file.is_file():
            return None
        if not self._path.exists() and self.output.is_file():
            with self.output.open("rb") as opened:
                if migrations.is_output_without_receipt(opened.read(64), self.command):
                    return {}
        checksum = _checksum(file)  # before the notes are read, since another process may be writing
        note = self._notes().get(checksum)
        return note if note and note["command"] == self.command else None

    def check(self, *files: Path) -> None:
        """Refuse to go on if one of these files is the user's."""
        for file in files:
            if file.exists() and self.note_on(file) is None and (file.is_dir() or file.stat().st_size):
                raise InputError(
                    f"{file} was not written by `chvit {self.command}`, or was changed since, and would be replaced; "
                    "name another --out, or remove it"
                )

    @contextmanager
    def writing(self, file: Path, note: dict[str, Any] | None = None) -> Iterator[Path]:
        """As `atomic_write`. The receipt is written first, so no kill leaves a file of chvit's without one."""
        with atomic_write(file) as draft:
            yield draft
            notes = self._notes() | {_checksum(draft): {"command": self.command, **(note or {})}}
            with atomic_write(self._path) as own:
                own.write_text(json.dumps(notes))

    def write_json(self, content: object, indent: int = 2) -> None:
        with self.writing(self.output) as draft:
            draft.write_text(json.dumps(content, indent=indent) + "\n")


def _checksum(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
