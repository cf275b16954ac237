"""A ChannelViT from the weights of an ordinary ViT.

The patch filter is the sum of the source's over its colours, and the channel embeddings start from zero. So one channel
gives what the source gives with that plane in all its colours.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from chvit.checkpoints import official, own
from chvit.errors import InputError
from chvit.models.channelvit.model import ChannelVisionTransformer
from chvit.models.transformer import check_sizes


def from_vit(
    source: dict[str, Tensor], settings: dict[str, Any], name: str, path: Path, overrides: dict[str, Any]
) -> ChannelVisionTransformer:
    """`source` has the names of chvit's ViT. `settings` are the model's keywords that its shapes do not tell."""
    state, weight = {key: value.float() for key, value in source.items()}, source["patch_embed.proj.weight"]
    channels = overrides.get("in_chans", len(overrides.get("channel_names") or ()) or weight.shape[1])
    check_sizes(1, 1, in_chans=channels)
    state["patch_embed.proj.weight"] = weight.float().sum(1)[:, None, None]
    state["patch_embed.channel_embed"] = torch.zeros(1, len(weight), channels, 1, 1)
    config = official.infer_config(state, name) | {"layer_scale": 1.0 if "blocks.0.ls1.gamma" in state else None}
    for fixed in "img_size", "patch_size":
        if overrides.get(fixed, config[fixed]) != config[fixed]:
            raise InputError(f"{name} has {fixed}={config[fixed]}; leave it out. Images may still be of any size")
    settings = {"resampling": "size"} | settings | overrides
    with torch.random.fork_rng([]):
        model = ChannelVisionTransformer.from_config(official.with_heads(config | settings, name))
    if model.config["num_classes"] != config["num_classes"]:  # A head of another size starts afresh.
        state = {key: value for key, value in state.items() if not key.startswith("head.")}
        state |= model.head.state_dict(prefix="head.")
    return own.fill(model, state, path)
