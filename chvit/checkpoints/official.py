"""Adapters from the official ChannelViT, ViT and MultiViT: their modules, state dicts and Lightning checkpoints."""

import math
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from chvit.checkpoints.own import fill, refuse_another_kind
from chvit.errors import InputError
from chvit.models.baselines.multivit import MultiViT
from chvit.models.baselines.vit import VisionTransformer
from chvit.models.catalog import SIZES
from chvit.models.channelvit.model import ChannelVisionTransformer
from chvit.models.parts import find
from chvit.models.saving import Saveable, mismatch, other_settings

_OFFICIAL_READOUTS = "get_intermediate_layers", "get_last_selfattention"
_SETTINGS = {"num_heads", "qk_scale", "norm_eps", "norm_layer"}  # overrides that make the two differ on purpose
_HEADS = {size["embed_dim"]: size["num_heads"] for size in SIZES.values()}


def from_official(module: nn.Module, **overrides: Any) -> Any:
    """A fast model that shares the Parameters of an official ChannelViT, ViT or MultiViT: training either one trains
    both. `overrides` replace keywords of the model, as `hcs="balanced"`."""
    if not isinstance(module, nn.Module):
        raise InputError(f"from_official got a {type(module).__name__}; it needs a module. For a file, use chvit.load")
    parameters: dict[str, Any] = dict(module.named_parameters())
    kind, config = class_of(parameters), infer_config(parameters, type(module).__name__)
    for name, part in module.named_modules():
        if change := _own_behaviour(part):
            raise InputError(
                f"{name or 'the module'} has {change}, which the fast model would leave out. Make the change on "
                "chvit's model: subclass its class or add the hook there, and load_state_dict(module.state_dict())"
            )
    source: Any = module.get_submodule("vits.0") if kind is MultiViT else module
    attention = source.blocks[0].attn
    sampled = getattr(source.patch_embed, "enable_sample", getattr(module, "enable_sample", False))
    config |= {
        "num_heads": attention.num_heads,
        "qk_scale": attention.scale,
        "hcs": "batch" if sampled else None,
        "drop_rate": find(source, "pos_drop.p") or 0.0,
        "attn_drop_rate": find(attention, "attn_drop.p") or 0.0,
        "drop_path_rate": float(find(source.blocks[-1], "drop_path.drop_prob") or 0.0),
    }
    dropouts = [part.p for name, part in module.named_modules() if name.endswith("input_drop") and hasattr(part, "p")]
    if any(dropouts):
        config["input_drop"] = dropouts[0]
    if kind is MultiViT and any(isinstance(value, str) and value == "max" for value in vars(module).values()):
        config["pooling"] = "max"
    if not isinstance(source.norm, nn.LayerNorm):
        raise InputError(f"the module's norm is a {type(source.norm).__name__}; from_official needs nn.LayerNorm")
    if overrides.keys() & {"pixel_mean", "pixel_std"}:
        raise InputError("from_official takes no pixel_mean or pixel_std; normalise the images as for the module")
    config |= {"norm_eps": source.norm.eps} | overrides
    with torch.device("meta"):
        model = kind.from_config(config)
    if fault := mismatch(parameters, model.state_dict()) or (
        None if overrides.keys() & _SETTINGS else other_settings(module, model)
    ):
        raise InputError(f"the module differs from the official model ({fault}); from_official needs it unchanged")
    for name, parameter in parameters.items():
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, parameter)
    return model.train(module.training)


def _own_behaviour(part: nn.Module) -> str | None:
    """What makes a part compute something other than the official one does, as far as that can be seen."""
    classes = [kind for kind in type(part).__mro__ if kind is not nn.Module]
    for method in "forward", "prepare_tokens", "interpolate_pos_encoding", *_OFFICIAL_READOUTS:
        owners = [kind for kind in classes if method in vars(kind)]
        if method in vars(part) or (len(owners) > 1 and not owners[0].__module__.startswith(("torch.", "chvit."))):
            return f"its own {method}"
    if part._forward_hooks or part._forward_pre_hooks:
        return "a forward hook"
    return None


def class_of(state: dict[str, Tensor]) -> Any:
    """The kind of model that an official state dict belongs to."""
    if "vits.0.cls_token" in state:
        return MultiViT
    weight = state.get("patch_embed.proj.weight")
    return VisionTransformer if weight is not None and weight.dim() == 4 else ChannelVisionTransformer


def infer_config(state: dict[str, Tensor], source: str) -> dict[str, Any]:
    """What the shapes of an official state dict say of its model. They do not say how many heads it has."""
    kind, classes = class_of(state), len(state.get("head.weight", ()))
    if kind is MultiViT:
        first = {key.removeprefix("vits.0."): value for key, value in state.items() if key.startswith("vits.0.")}
        count = len({key.split(".")[1] for key in state if key.startswith("vits.")})
        return infer_config(first, source) | {"in_chans": count, "num_classes": classes}
    layout = "hcs" if "patch_embed.channel_embed.weight" in state else "channelvit"
    table, axis = ("patch_embed.channel_embed.weight", 0) if layout == "hcs" else ("patch_embed.channel_embed", 2)
    if kind is VisionTransformer:
        table, axis = "patch_embed.proj.weight", 1
    for key in "cls_token", "pos_embed", table, "patch_embed.proj.weight", "blocks.0.mlp.fc1.weight":
        if key not in state:
            raise InputError(
                f"{source} has no {key}; it needs to be a ChannelViT, ViT or MultiViT, or a file written by model.save"
            )
    width, patch = state["cls_token"].shape[-1], state["patch_embed.proj.weight"].shape[-1]
    hidden = state["blocks.0.mlp.fc1.weight"].shape[0]
    config: dict[str, Any] = {
        "img_size": math.isqrt(state["pos_embed"].shape[1] - 1) * patch,
        "patch_size": patch,
        "in_chans": state[table].shape[axis],
        "num_classes": classes,
        "embed_dim": width,
        "depth": len({key.split(".")[1] for key in state if key.startswith("blocks.")}),
        "mlp_ratio": hidden / width if int(width * (hidden / width)) == hidden else (hidden + 0.5) / width,
        "qkv_bias": "blocks.0.attn.qkv.bias" in state,
    }
    config |= {"memory_tokens": state["memory"].shape[1]} if "memory" in state else {}
    config |= {"gated_pool": True} if "pool.query" in state else {}
    return config if kind is VisionTransformer else config | {"layout": layout}


def from_state(stored: Any, path: Path, overrides: dict[str, Any]) -> Saveable:
    """The model of a state dict or a Lightning checkpoint, with the settings of the official factories."""
    refuse_another_kind(path, overrides)
    state = backbone_state(stored, path)
    config = infer_config(state, str(path))
    if not overrides.keys() & {"hcs", "enable_sample"}:
        config["hcs"] = "batch" if config.get("layout") == "hcs" else None
    with torch.random.fork_rng([]):
        return fill(class_of(state).from_config(with_heads(config | overrides, str(path))), state, path)


def with_heads(config: dict[str, Any], source: str) -> dict[str, Any]:
    """`config`, with the factories' number of heads for its width if it has none."""
    config = {"num_heads": _HEADS.get(config["embed_dim"])} | config
    if config["num_heads"] is None:
        raise InputError(
            f"{source} does not say how many heads its width of {config['embed_dim']} has; "
            "give it, as chvit.load(path, num_heads=...)"
        )
    return config


def backbone_state(stored: Any, path: Path) -> dict[str, Tensor]:
    """The backbone's tensors, out of any wrapping. A Lightning checkpoint's linear classifier becomes `head`."""
    state = stored.get("state_dict", stored) if isinstance(stored, dict) else None
    if not isinstance(state, dict):
        raise InputError(f"{path} holds no state dict; it needs one, from torch.save(model.state_dict(), path)")
    state = {str(key): value for key, value in state.items() if isinstance(value, Tensor)}
    prefixes = sorted({re.sub(r"(vits\.\d+\.)?cls_token$", "", key) for key in state if key.endswith("cls_token")})
    if len(prefixes) > 1:  # DINO keeps a student and a teacher, and its teacher is the one to use.
        prefixes = [p for p in prefixes if "teacher" in p] or [p for p in prefixes if p == "backbone."] or prefixes
    if len(prefixes) > 1:
        raise InputError(f"{path} holds several models ({', '.join(prefixes[:4])}); save the one you want on its own")
    prefix = prefixes[0] if prefixes else ""
    found = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
    if prefix and {"classifier.weight", "classifier.bias"} <= state.keys():
        found |= {"head.weight": state["classifier.weight"], "head.bias": state["classifier.bias"]}
    return found


class _Inert:
    """Stands for any object in a pickle that is not a tensor or plain data. It takes everything and does nothing."""

    def __init__(self, *args: Any, **keywords: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


def read_pickle(path: Path) -> Any:
    """Read a file of `torch.save` with code execution off.

    Lightning stores hyper-parameters as objects, such as Hydra's configs, which PyTorch then refuses. None is needed,
    so each class that the file names is read as an inert one. Nothing that the file names is imported or called.
    """
    try:
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        stand_ins: Any = [(type("Inert", (_Inert,), {}), name) for name in named]
        with torch.serialization.safe_globals(stand_ins):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # A file that is cut short fails wherever the unpickler happens to be.
        raise InputError(
            f"{path} is damaged, is no checkpoint, or cannot be read without running code from it, which chvit never "
            "does. Copy it again; or, where it was made, save torch.save(model.state_dict(), path)"
        ) from error
