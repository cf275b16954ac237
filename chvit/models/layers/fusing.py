"""When a kernel may stand in for a layer, and when the layer itself has to be called."""

from typing import TypeGuard, TypeVar

from torch import Tensor, nn

from chvit_kernels import add_layer_norm
from chvit_kernels.linear import linear

Module = TypeVar("Module", bound=nn.Module)


def first_weight(module: nn.Module, otherwise: Tensor | None = None) -> Tensor:
    """A weight that shows the module's dtype and device. A replica of `nn.DataParallel` lists no parameters."""
    weight: Tensor | None = next(iter(module._parameters.values()), None)  # quicker, where it has one of its own
    if weight is None:
        weight = next(module.parameters(), None)
    if weight is None:
        copies = [each for part in module.modules() for each in getattr(part, "_former_parameters", {}).values()]
        weight = copies[0] if copies else otherwise
    assert weight is not None
    return weight


def add_norm(norm: nn.Module, branch: Tensor | None, stream: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """`norm(stream + scale * branch)` in the dtype of the norm's weights or of autocast, and that sum."""
    if branch is not None and fusable(norm, nn.LayerNorm):
        return add_layer_norm(branch, stream, norm.weight, norm.bias, eps=norm.eps, scale=scale)
    if branch is not None:
        stream = stream + (branch if scale is None else (branch * scale[:, None]).to(stream.dtype))
    return norm(stream.to(first_weight(norm, stream).dtype)), stream


def is_plain(module: nn.Module, kind: type[Module]) -> TypeGuard[Module]:
    """Whether a kernel may stand in for `module`. One with a hook, an adapter or its own `forward` gets called."""
    if type(module) is not kind:
        return False
    hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return not hooked and "forward" not in module.__dict__


def fusable(layer: nn.Module, kind: type[Module], needs_bias: bool = True) -> TypeGuard[Module]:
    """Whether a kernel may read the parameters of a Linear or LayerNorm. Quantised ones are tensor subclasses."""
    return (
        is_plain(layer, kind)
        and type(layer.weight) in (nn.Parameter, Tensor)
        and (layer.bias is not None or not needs_bias)
    )


def idle(*modules: nn.Module) -> bool:
    """Whether all of `modules` would return their input, with nobody looking."""
    for each in modules:
        if not (is_plain(each, nn.Dropout) and not (each.training and each.p)) and not is_plain(each, nn.Identity):
            return False
    return True


def call_linear(layer: nn.Module, x: Tensor) -> Tensor:
    return linear(x, layer.weight, layer.bias) if fusable(layer, nn.Linear, needs_bias=False) else layer(x)
