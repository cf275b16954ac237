"""Writing files so that a crash leaves the old one or the new one, never a part; and noticing when files change."""

import errno
import glob
import os
import secrets
import shutil
import socket
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ABANDONED_SECONDS = 24 * 3600


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path with the same suffix; it replaces `path` once the block has ended without an error."""
    with drafting(Path(path)) as draft:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        os.replace(draft, path)


@contextmanager
def drafting(target: Path) -> Iterator[Path]:
    """Yield a hidden path beside `target`, for a file or a folder, and remove it afterwards.

    Drafts that a killed process left go first: at once if it ran on this machine, else after a day untouched.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    host = f"{zlib.crc32(socket.gethostname().encode()):08x}"
    for old in target.parent.glob(glob.escape(f".{target.stem}.") + "*" + glob.escape(f".partial{target.suffix}")):
        with suppress(OSError):
            owner = old.name.removeprefix(f".{target.stem}.").split("-")
            if (owner[0] == host and _has_ended(owner[1])) or time.time() - old.stat().st_mtime > _ABANDONED_SECONDS:
                _remove(old)
    draft = target.with_name(f".{target.stem}.{host}-{os.getpid()}-{secrets.token_hex(2)}.partial{target.suffix}")
    try:
        yield draft
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        message = f"{target} cannot be written ({os.strerror(error.errno)}); free some space, or write to another disk"
        raise OSError(error.errno, message) from None
    finally:
        _remove(draft)


def _has_ended(process: str) -> bool:
    try:
        if os.name == "posix":
            os.kill(int(process), 0)
    except ProcessLookupError:
        return True
    return False


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def stamp(*paths: str | os.PathLike[str]) -> str:
    """Changes whenever one of these files changes, appears or vanishes.

    It has the change time too: a copy that keeps its dates can replace a file with another of the same size.
    """
    parts = []
    for path in paths:
        try:
            status = os.stat(path)
            parts.append(f"{status.st_size:x}-{status.st_mtime_ns:x}-{status.st_ctime_ns:x}")
        except OSError:
            parts.append("none")
    return "".join(f"{part} " for part in parts)
