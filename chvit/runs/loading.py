"""`load`: from any kind of checkpoint to a model."""

import difflib
import os
from pathlib import Path
from typing import Any

from chvit.checkpoints import hub as pretrained
from chvit.checkpoints import official, released
from chvit.errors import InputError
from chvit.models import saving


def load(source: str | os.PathLike[str], **overrides: Any) -> Any:
    """Load a model, on the CPU and in eval mode. No code from the file is run.

    `source` is a file of `model.save`, a run folder, an official state dict or Lightning checkpoint, the name of
    released weights, or a pretrained ViT or DINOv2: its folder, or its name on the Hugging Face Hub, as
    "facebook/dinov2-small" or "hf:owner/name". A path that exists comes before any name. `overrides` replace keywords
    of the model, as in `load(path, hcs="balanced", drop_path_rate=0.1)`.
    """
    path, name = Path(source).expanduser(), os.fspath(source)
    if not path.exists():
        if name in released.CHANNELS:
            return released.load(name, overrides).eval()
        if repository := pretrained.hub_name(name):
            return pretrained.from_hub(repository, overrides).eval()
    if path.is_dir():
        folder, path = path, path / "model.safetensors"
        if (folder / "config.json").is_file() and path.is_file() and saving.read(path)[1] is None:
            return pretrained.from_folder(folder, overrides).eval()
    if not path.is_file():
        close = difflib.get_close_matches(name, released.CHANNELS, n=1)
        raise InputError(
            f"{path} does not exist{f' (is it {close[0]}?)' if close else ''}; give a .safetensors, .pth or .ckpt "
            "file, a run folder, the name of released weights, or hf:OWNER/NAME for a ViT on the Hugging Face Hub"
        )
    if path.suffix.lower() in (".csv", ".tsv", ".parquet"):
        raise InputError(f"{path} is a table, not a model; a command takes MODEL first, then MANIFEST")
    if not _is_safetensors(path):
        if path.stem in released.CHANNELS:
            return released.read(path.stem, path, overrides).eval()
        return official.from_state(official.read_pickle(path), path, overrides).eval()
    state, header = saving.read(path)
    if header is None:
        return official.from_state(state, path, overrides).eval()
    return saving.restore(path, state, header, overrides).eval()


def _is_safetensors(path: Path) -> bool:
    """By content, since `save` takes any name: eight bytes of length, then JSON."""
    with path.open("rb") as file:
        return file.read(10)[8:] == b'{"' or path.suffix == ".safetensors"
