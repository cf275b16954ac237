"""`load`: from any kind of checkpoint to a model."""

import difflib
import os
from pathlib import Path
from typing import Any

from chvit.checkpoints import hub, official, own, released, vits
from chvit.errors import InputError
from chvit.models.catalog import CLASSES
from chvit.models.saving import Saveable
from chvit.trained.model import TrainedModel
from chvit.trained.probed import ProbedModel

_CLASSES: own.Classes = {**CLASSES, "TrainedModel": TrainedModel, "ProbedModel": ProbedModel}  # that a file may name


def load(source: str | os.PathLike[str], **overrides: Any) -> Any:
    """Load a model, on the CPU and in eval mode. No code from the file is run.

    `source` is a file of `model.save`, a run folder, an official state dict or Lightning checkpoint, the name of
    released weights, or a pretrained ViT or DINOv2: its folder, or its name on the Hugging Face Hub, as
    "facebook/dinov2-small" or "hf:owner/name". A path that exists comes before any name. `overrides` replace keywords
    of the model, as in `load(path, hcs="balanced", drop_path_rate=0.1)`.
    """
    return _read(source, overrides).eval()


def _read(source: str | os.PathLike[str], overrides: dict[str, Any]) -> Saveable:
    path, name = Path(source).expanduser(), os.fspath(source)
    if not path.exists():
        if name in released.CHANNELS:
            return released.read(name, released.fetch(name), overrides)
        if repository := hub.hub_name(name):
            return hub.from_hub(repository, overrides)
    if path.is_dir():
        folder, path = path, path / "model.safetensors"
        if (folder / "config.json").is_file() and path.is_file() and own.read(path)[1] is None:
            return hub.convert(str(folder), folder.joinpath, overrides)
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
            return released.read(path.stem, path, overrides)
        return vits.from_stored(official.read_pickle(path), path, overrides)
    state, header = own.read(path)
    if header is None:
        return vits.from_stored(state, path, overrides)
    return own.restore(path, state, header, overrides, _CLASSES)


def _is_safetensors(path: Path) -> bool:
    """By content, since `save` takes any name: eight bytes of length, then JSON."""
    with path.open("rb") as file:
        return file.read(10)[8:] == b'{"' or path.suffix == ".safetensors"
