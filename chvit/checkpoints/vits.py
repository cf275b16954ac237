"""A ChannelViT from an ordinary ViT, as DINO, DINOv2 and timm store it: a state dict, or a training checkpoint.

The patch filter is the sum of the source's over its colours, and the channel embeddings start from zero. So one channel
gives what the source gives with that plane in all its colours. With `model="vit"`, it stays the ViT that it is.
"""

import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from chvit.checkpoints import official, own
from chvit.errors import InputError
from chvit.models.baselines.vit import VisionTransformer
from chvit.models.channelvit.model import ChannelVisionTransformer
from chvit.models.official_methods import OfficialMethods
from chvit.models.saving import Saveable
from chvit.models.transformer import check_sizes

_KINDS: dict[str, type[OfficialMethods]] = {"channelvit": ChannelVisionTransformer, "vit": VisionTransformer}
_NESTS = "teacher", "student", "model"  # The teacher is the one to use.
_OF_DINOV2 = {"mask_token", "register_tokens", "reg_token"}


def from_stored(stored: Any, path: Path, overrides: dict[str, Any]) -> Saveable:
    """The model of a file that is not chvit's own.

    An ordinary ViT becomes a ChannelViT, unless the file may as well be the official ViT baseline's and the keywords
    fit that.
    """
    nests = [key for key in _NESTS if isinstance(stored, dict) and isinstance(stored.get(key), dict)]
    nested = bool(nests) and "state_dict" not in stored
    stored = stored[nests[0]] if nested else stored
    state = official.backbone_state(stored, path)
    if is_vit(state) and (nested or _only_converts(state, overrides)):
        return convert(state, {}, path, overrides)
    return official.from_state(stored, path, overrides)


def is_vit(state: dict[str, Tensor]) -> bool:
    return {"cls_token", "pos_embed", "patch_embed.proj.weight"} <= state.keys() and (
        state["patch_embed.proj.weight"].dim() == 4
    )


def _only_converts(state: dict[str, Tensor], overrides: dict[str, Any]) -> bool:
    colours = state["patch_embed.proj.weight"].shape[1]
    channels = overrides.get("in_chans", len(overrides.get("channel_names") or ()) or colours)
    scaled = any(key.endswith("ls1.gamma") for key in state) and "layer_scale" not in overrides
    asked = channels != colours or bool(overrides.keys() & {"attention", "resampling", "model"})
    return scaled or asked or bool(state.keys() & _OF_DINOV2)


def convert(
    source: dict[str, Tensor], settings: dict[str, Any], path: Path, overrides: dict[str, Any]
) -> OfficialMethods:
    """Register tokens become memory tokens, and the position table is resampled as the source's own code does."""
    if any(".mlp.w12." in key for key in source):
        raise InputError(f"{path} has an MLP that ChannelViT lacks; it needs a model with the plain GELU one")
    # DINOv2's training code groups the blocks into chunks, in which each keeps its number.
    state = {re.sub(r"^blocks\.\d+\.(?=\d+\.)", "blocks.", key): value.float() for key, value in source.items()}
    from_timm = "mask_token" not in state and "blocks.0.ls1.gamma" in state
    state.pop("mask_token", None)
    for key in state.keys() & {"register_tokens", "reg_token"}:
        state["memory"] = state.pop(key)
    # timm's table has a row for each token before the patches, or for none.
    table, registers = state["pos_embed"], state["memory"].shape[1] if "memory" in state else 0
    if _is_square(table.shape[1]) and not _is_square(table.shape[1] - 1):
        state["pos_embed"] = torch.cat([torch.zeros_like(table[:, :1]), table], 1)
    elif "reg_token" in source and _is_square(table.shape[1] - 1 - registers):
        state["memory"] = state["memory"] + table[:, 1 : 1 + registers]
        state["pos_embed"] = torch.cat([table[:, :1], table[:, 1 + registers :]], 1)
    resampling = "antialias" if registers or from_timm else "offset"
    return from_vit(state, {"resampling": resampling} | settings, str(path), path, overrides)


def from_vit(
    source: dict[str, Tensor], settings: dict[str, Any], name: str, path: Path, overrides: dict[str, Any]
) -> OfficialMethods:
    """`source` has the names of chvit's ViT. `settings` are the model's keywords that its shapes do not tell."""
    state, weight = {key: value.float() for key, value in source.items()}, source["patch_embed.proj.weight"]
    channels = overrides.get("in_chans", len(overrides.get("channel_names") or ()) or weight.shape[1])
    check_sizes(1, 1, in_chans=channels)
    overrides = dict(overrides)
    if (kind := overrides.pop("model", "channelvit")) not in _KINDS:
        raise InputError(f"model is {kind!r}; it needs 'channelvit' or 'vit'")
    if kind == "channelvit":
        state["patch_embed.proj.weight"] = weight.float().sum(1)[:, None, None]
        state["patch_embed.channel_embed"] = torch.zeros(1, len(weight), channels, 1, 1)
    elif channels != weight.shape[1]:
        raise InputError(f"as a ViT, {name} has {weight.shape[1]} channels; chvit.with_channels gives it others")
    config = official.infer_config(state, name) | {"layer_scale": 1.0 if "blocks.0.ls1.gamma" in state else None}
    for fixed in "img_size", "patch_size":
        if overrides.get(fixed, config[fixed]) != config[fixed]:
            raise InputError(f"{name} has {fixed}={config[fixed]}; leave it out. Images may still be of any size")
    settings = {"resampling": "size"} | settings | overrides
    with torch.random.fork_rng([]):
        model = _KINDS[kind].from_config(official.with_heads(config | settings, name))
    if model.config["num_classes"] != config["num_classes"]:  # A head of another size starts afresh.
        state = {key: value for key, value in state.items() if not key.startswith("head.")}
        state |= model.head.state_dict(prefix="head.")
    return own.fill(model, state, path)


def _is_square(count: int) -> bool:
    return count > 0 and math.isqrt(count) ** 2 == count
