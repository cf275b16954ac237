"""When a kernel may stand in for a layer, and when the layer itself has to be called."""

from typing import Any, TypeGuard, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as registry

from chvit.models.parts import first_weight
from chvit_kernels import add_layer_norm, linear
from chvit_kernels.runtime import autocast_dtype

Module = TypeVar("Module", bound=nn.Module)
Layer = tuple[Tensor, Tensor | None]  # a weight and a bias


def add_norm(norm: nn.Module, branch: Tensor | None, stream: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """`norm(stream + scale * branch)` in the dtype of the norm's weights or of autocast, and that sum."""
    if branch is not None and fusable(norm, nn.LayerNorm):
        return add_layer_norm(branch, stream, norm.weight, norm.bias, eps=norm.eps, scale=scale)
    if branch is not None:
        stream = stream + (branch if scale is None else (branch * scale[:, None]).to(stream.dtype))
    return norm(stream.to(first_weight(norm, stream).dtype)), stream


def is_changed(module: nn.Module, harmless: str = "") -> bool:
    """Whether it has a hook or a `forward` of its own. Forward hooks with the name `harmless` do not count."""
    hooks: Any = module._forward_hooks
    hooks = hooks and any([getattr(hook, "__name__", None) != harmless for hook in hooks.values()])
    hooks = hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooks) or "forward" in module.__dict__


def is_watched(module: nn.Module, harmless: str = "") -> bool:
    """Whether it has to be called: it `is_changed`, or a global hook sees every module."""
    return bool(
        registry._global_forward_hooks or registry._global_forward_pre_hooks
        or registry._global_backward_hooks or registry._global_backward_pre_hooks
        or is_changed(module, harmless)
    )  # fmt: skip


def is_plain(module: nn.Module, kind: type[Module]) -> TypeGuard[Module]:
    """Whether a kernel may stand in for `module`. One with a hook, an adapter or its own `forward` gets called."""
    return type(module) is kind and not is_watched(module)


def weight_and_bias(layer: Any) -> Any:
    """From the layer's own table, which is ten times as quick as its attributes."""
    table = layer._parameters
    try:
        return table["weight"], table["bias"]
    except KeyError:  # A replica of nn.DataParallel holds them as plain attributes.
        return layer.weight, layer.bias


def fusable(layer: nn.Module, kind: type[Module]) -> TypeGuard[Module]:
    """Whether a kernel may read the parameters of a Linear or LayerNorm. Quantised ones are tensor subclasses."""
    return is_plain(layer, kind) and type(weight_and_bias(layer)[0]) in (nn.Parameter, Tensor)


def folded(layer: Any, gamma: Tensor | None) -> Layer | None:
    """The weight and the bias of a Linear whose outputs a LayerScale multiplies by `gamma`, if there is one.

    None in float16, where a small scale would take the weights below the normal numbers.
    """
    weight, bias = weight_and_bias(layer)
    if gamma is None:
        return weight, bias
    if autocast_dtype(weight) == torch.float16:
        return None
    return weight * gamma.unsqueeze(1), None if bias is None else bias * gamma


def idle(*modules: nn.Module) -> bool:
    """Whether all of `modules` would return their input, with nobody looking."""
    for each in modules:
        if not (is_plain(each, nn.Dropout) and not (each.training and each.p)) and not is_plain(each, nn.Identity):
            return False
    return True


def call_linear(layer: nn.Module, x: Tensor) -> Tensor:
    return linear(x, layer.weight, layer.bias) if fusable(layer, nn.Linear) else layer(x)
