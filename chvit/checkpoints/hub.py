"""A ChannelViT from an ordinary pretrained ViT or DINOv2 in the Hugging Face format."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from chvit.checkpoints import own, vits
from chvit.errors import InputError, require
from chvit.models.official_methods import OfficialMethods

# A bare `owner/name` could as well be a mistyped path, which must not be sent anywhere; these cannot be mistaken.
_HUB_NAME = re.compile(r"hf:(.+)|((?:google/vit|facebook/dino)[\w.-]*)")
_OUTER = {
    "cls_token": "embeddings.cls_token",
    "pos_embed": "embeddings.position_embeddings",
    "patch_embed.proj.weight": "embeddings.patch_embeddings.projection.weight",
    "patch_embed.proj.bias": "embeddings.patch_embeddings.projection.bias",
    "norm.weight": "layernorm.weight",
    "norm.bias": "layernorm.bias",
}
_OF_VIT = {
    "norm1": "layernorm_before",
    "attn.proj": "attention.output.dense",
    "norm2": "layernorm_after",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
}
_OF_DINOV2 = {ours: ours for ours in _OF_VIT} | {"attn.proj": "attention.output.dense"}
_REGISTERS = "dinov2_with_registers"
_BLOCK = {"vit": _OF_VIT, "dinov2": _OF_DINOV2, _REGISTERS: _OF_DINOV2}


def hub_name(source: str) -> str | None:
    """The repository on the Hugging Face Hub that `source` names, if it names one."""
    match = _HUB_NAME.fullmatch(source)
    return None if match is None else match[1] or match[2]


def from_hub(name: str, overrides: dict[str, Any]) -> OfficialMethods:
    """Download the model, or find it in the Hub's cache."""
    hub = require("huggingface_hub", "hub")

    def fetch(file: str) -> Path:
        try:
            return Path(hub.hf_hub_download(name, file))
        except Exception as error:  # The client's errors have no common base, and differ between its versions.
            raise InputError(
                f"{file} of {name} is not in the Hugging Face cache and cannot be downloaded ({type(error).__name__}); "
                "check the name and the connection, or give a folder with its config.json and model.safetensors"
            ) from error

    return convert(name, fetch, overrides)


def convert(name: str, fetch: Callable[[str], Path], overrides: dict[str, Any]) -> OfficialMethods:
    """`fetch` gives the path of config.json and of model.safetensors, as `save_pretrained` writes them."""
    settings = _settings(name, fetch("config.json"))
    path, kind = fetch("model.safetensors"), settings.get("model_type")
    source = {key.removeprefix(f"{kind}."): value.float() for key, value in own.read(path)[0].items()}
    if vits.is_vit(source):
        heads = settings.get("num_heads", settings.get("num_attention_heads"))
        known = {} if heads is None else {"num_heads": heads}
        known |= {"resampling": "antialias"} if "architecture" in settings else {}  # Only timm's config has it.
        return vits.convert(source, known, path, overrides)
    if kind not in _BLOCK:
        raise _wrong_type(name, kind)
    try:
        state = _renamed(source, kind)
    except KeyError as error:
        raise InputError(f"{path} has no {error.args[0]}; it needs the weights of a whole {kind} model") from None
    known = {
        "num_heads": settings.get("num_attention_heads", 12),
        "norm_eps": settings.get("layer_norm_eps", 1e-12 if kind == "vit" else 1e-6),
    } | ({"resampling": "antialias"} if kind == _REGISTERS else {})
    return vits.from_vit(state, known, name, path, overrides)


def _settings(name: str, path: Path) -> dict[str, Any]:
    """The config, checked before the weights are fetched."""
    try:
        settings = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a model's config in JSON; copy or download it again") from error
    if "architecture" in settings:
        if not str(settings["architecture"]).startswith("vit_") or settings.get("global_pool", "token") != "token":
            raise InputError(f"{name} is timm's {settings['architecture']}; it needs to be a ViT that is read at CLS")
    elif settings.get("model_type") not in _BLOCK and "auto_map" not in settings:  # That marks a publisher's own code.
        raise _wrong_type(name, settings.get("model_type"))
    if settings.get("use_swiglu_ffn") or settings.get("hidden_act", "gelu") != "gelu":
        raise InputError(f"{name} has an MLP that ChannelViT lacks; it needs a model with the plain GELU one")
    if any(len(set(size)) > 1 for key in ("image_size", "patch_size") if isinstance(size := settings.get(key), list)):
        raise InputError(f"{name} has oblong images or patches; it needs a model with square ones")
    return settings


def _wrong_type(name: str, kind: Any) -> InputError:
    return InputError(f"{name} is of the type {kind!r}; it needs to be one of {', '.join(map(repr, _BLOCK))}")


def _renamed(source: dict[str, Tensor], kind: str) -> dict[str, Tensor]:
    state = {ours: source[theirs] for ours, theirs in _OUTER.items()}
    if kind == _REGISTERS and source["embeddings.register_tokens"].numel():
        state["memory"] = source["embeddings.register_tokens"]
    for index in range(len({key.split(".")[2] for key in source if key.startswith("encoder.layer.")})):
        ours, theirs = f"blocks.{index}.", f"encoder.layer.{index}."
        for leaf in "weight", "bias":
            state |= {f"{ours}{new}.{leaf}": source[f"{theirs}{old}.{leaf}"] for new, old in _BLOCK[kind].items()}
            parts = [f"{theirs}attention.attention.{part}.{leaf}" for part in ("query", "key", "value")]
            if leaf == "weight" or parts[0] in source:
                state[f"{ours}attn.qkv.{leaf}"] = torch.cat([source[part] for part in parts])
        if kind != "vit":
            state |= {f"{ours}ls{i}.gamma": source[f"{theirs}layer_scale{i}.lambda1"] for i in (1, 2)}
    if kind == "vit" and "classifier.weight" in source:  # DINOv2's classifier reads the patches too.
        state |= {f"head.{leaf}": source[f"classifier.{leaf}"] for leaf in ("weight", "bias")}
    return state
