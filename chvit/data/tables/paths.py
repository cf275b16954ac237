"""From a manifest's cell to a file on this computer. Nothing is ever fetched."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from chvit.data.images.ngff import is_zarr
from chvit.data.tables.listings import walk_files
from chvit.errors import InputError
from chvit.names import fold

_WEB = re.compile(r"(?!file:)[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_DRIVE = re.compile(r"/?[a-z]:/", re.IGNORECASE)


def join(folder: str, name: str) -> str:
    """A `PathName_` cell and a `FileName_` cell as one path. A name that is already complete stands alone."""
    plain = name.replace("\\", "/")
    if not folder or plain.startswith("/") or plain.lower().startswith("file:") or _WEB.match(plain):
        return name
    return name if _DRIVE.match(plain) else folder.rstrip("/\\") + "/" + name


def _plain_path(cell: str) -> str:
    text = cell.strip('"').replace("\\", "/")  # Windows' "Copy as path" adds the quotes
    if _WEB.match(text):
        return unquote(urlsplit(text).path)
    if text.lower().startswith("file:"):
        text = re.sub(r"^//(localhost)?(?=/)", "", unquote(text[5:]), flags=re.IGNORECASE)
        return text.lstrip("/") if _DRIVE.match(text) else text
    return os.path.expanduser(text)


def _is_image(path: str) -> bool:
    return os.path.isfile(path) or is_zarr(path)


class PathResolver:
    """Finds files relative to a manifest's folder, or anywhere under `image_root`."""

    def __init__(self, folder: Path, image_root: str | Path | None = None) -> None:
        self.folder = os.path.abspath(folder)
        self.root = os.path.abspath(os.path.expanduser(image_root)) if image_root is not None else None
        if self.root is not None and not os.path.isdir(self.root):
            raise InputError(f"--image-root {image_root} is not a folder")
        self._by_tail: dict[tuple[str, ...], dict[str, list[str]]] = {}
        self._claimed: dict[str, str] = {}
        self._listings: dict[str, dict[str, list[str]]] = {}

    def resolve(self, cell: str) -> str:
        """The absolute path of the file that `cell` names."""
        try:
            text, is_web = _plain_path(cell), bool(_WEB.match(cell))
        except ValueError as error:
            raise InputError(f"{cell} is not a valid address ({error})") from None
        if self.root is not None:
            found = self._under_root(self.root, text, is_web) or (None if is_web else self._local(cell, text))
            if found is None:
                raise InputError(f"{cell} is missing: no file of that name is under --image-root {self.root}")
            return found
        if is_web:
            raise InputError(
                f"{cell} is a web address, and nothing is fetched; download the images and name their folder "
                "with --image-root"
            )
        found = self._local(cell, text)
        if found is None:
            place = os.path.join(self.folder, text)
            cause = "is a folder, not a file" if os.path.isdir(place) else "is missing"
            where = "" if _DRIVE.match(text) or os.path.isabs(text) else f" (looked in {self.folder})"
            raise InputError(
                f"{cell} {cause}{where}; correct the path, or name the folder of the images with --image-root"
            )
        return found

    def _local(self, cell: str, text: str) -> str | None:
        for spelling in (cell, text):
            if _is_image(path := os.path.join(self.folder, spelling)):
                return path if ".." in spelling else os.path.normpath(path)
        return self._ignoring_case(os.path.normpath(os.path.join(self.folder, text)), _is_image)

    def _ignoring_case(self, path: str, exists: Callable[[str], bool]) -> str | None:
        """The one file that Windows or macOS would open for `path`."""
        folder, name = os.path.split(path)
        if not name:
            return None
        if not os.path.isdir(folder):
            folder = self._ignoring_case(folder, os.path.isdir) or ""
        if folder not in self._listings:
            listing = defaultdict(list)
            for entry in os.listdir(folder) if os.access(folder, os.R_OK) else []:
                listing[fold(entry)].append(entry)
            self._listings[folder] = listing
        matches = self._listings[folder].get(fold(name), [])
        found = os.path.join(folder, matches[0]) if len(matches) == 1 else None
        return found if found and exists(found) else None

    def _under_root(self, root: str, text: str, is_web: bool) -> str | None:
        """The file under the root that shares the longest tail of folders with `text`."""
        if not is_web and not os.path.isabs(text) and _is_image(exact := os.path.join(root, text)):
            return self._claim(os.path.normpath(exact), text)
        if inside := re.fullmatch(r"(.*?\.zarr)/(.+)", text, re.IGNORECASE):  # The search does not enter a store.
            store = self._under_root(root, inside[1], is_web)
            return image if store and _is_image(image := os.path.normpath(os.path.join(store, inside[2]))) else None
        wanted = tuple(fold(text).split("/")[::-1])
        best = self._ending_in(root, (), ()).get(wanted[0], [])
        for depth in range(1, len(wanted)):
            if len(best) < 2 or not (closer := self._ending_in(root, wanted[:depth], best).get(wanted[depth])):
                break
            best = closer
        if len(best) > 1:
            raise InputError(
                f"{text} fits {len(best)} files under --image-root, among them {best[0]} and {best[1]}; name a "
                "narrower folder, or give more of the path in the manifest"
            )
        return self._claim(best[0], text) if best else None

    def _ending_in(self, root: str, tail: tuple[str, ...], files: Sequence[str]) -> dict[str, list[str]]:
        """`files`, whose last parts are `tail` backwards, by the part before those. Each is grouped once."""
        if tail not in self._by_tail:
            groups = defaultdict(list)
            for file in files if tail else walk_files(Path(root)):
                parts = fold(file).split(os.sep)
                groups[parts[max(0, len(parts) - 1 - len(tail))]].append(file)
            self._by_tail[tail] = groups
        return self._by_tail[tail]

    def _claim(self, file: str, text: str) -> str:
        """Plates repeat file names: a plate that is absent must not be given the images of another."""
        text = os.path.normpath(text)
        first = self._claimed.setdefault(file, text)
        if fold(first) != fold(text):
            raise InputError(
                f"{text} and {first} both lead to {file} under --image-root, so one of them is missing there"
            )
        return file
