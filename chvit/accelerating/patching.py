"""`accelerate`: each known block becomes an instance of a subclass of its class, which has another `forward`.

Nothing else of the model changes, so its parameters, its methods, its copies and its wrappers work as they did.
"""

import functools
import logging
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from chvit.accelerating import families
from chvit.accelerating.families import Family, family_of, name_of
from chvit.accelerating.fused import Parts, run_block, run_stack
from chvit.errors import InputError
from chvit.models.base import Backbone
from chvit.models.layers.fusing import is_watched
from chvit.models.parts import evaluating, find, first_weight
from chvit_kernels.op import needs_the_formula

Model = TypeVar("Model", bound=nn.Module)
log = logging.getLogger("chvit")

# Any other argument of a block that is set, such as a mask, sends the call to the block's own `forward`.
_HARMLESS = {"rope", "output_hidden_states", "return_dict", "interpolate_pos_encoding", "num_items_in_batch"}
_PARTS = "attention", "the add and the norm", "the MLP"


def accelerate(model: Model) -> Model:
    """Put a timm ViT, or a Hugging Face ViT, DINOv2 or MAE, on chvit's ops, in place, and return it.

    `model` may also be a module that holds such models. Each block is checked against its own `forward` first.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"the model is a {type(model).__name__}; accelerate needs an nn.Module")
    blocks = {block: family for block in model.modules() if (family := family_of(block))}
    if not blocks:
        if any(isinstance(part, Accelerated | Backbone) for part in model.modules()):
            return model
        lists = [part for part in model.modules() if isinstance(part, nn.ModuleList | nn.Sequential) and len(part)]
        own = f", but {type(max(lists, key=len)[0]).__name__}" if lists else ""
        raise InputError(
            f"this {type(model).__name__} has no block that accelerate knows{own}; it needs the ordinary pre-norm "
            "blocks of a timm ViT, or of a Hugging Face ViT, DINOv2 or MAE"
        )
    gives_tuples = [_check(block, family) for block, family in blocks.items()]
    has_rope = any(isinstance(getattr(part, "rope", None), nn.Module) for part in model.modules())
    fused = Counter(_fused_parts(block, family, has_rope) for block, family in blocks.items())
    if not any(fused):
        raise InputError(
            f"neither the attention nor the MLP of this {type(model).__name__} has a fused form, so accelerate would "
            "gain nothing; the model is unchanged"
        )
    for (block, family), in_tuple in zip(blocks.items(), gives_tuples, strict=True):
        block.__class__, block._chvit = _subclass(type(block)), (family, in_tuple)  # type: ignore[assignment, arg-type]
    for stack in model.modules():
        if name_of(type(stack)) in families.STACKS and not blocks.keys().isdisjoint(_blocks_of(stack)):
            stack.register_forward_pre_hook(_enter_stack, with_kwargs=True)
            stack.register_forward_hook(_leave_stack, always_call=True)
    for done, count in fused.items():
        left = ", ".join(part for part in _PARTS if part not in done)
        summary = f"fused: {', '.join(done) or 'nothing'}" + f"; as before: {left}" * bool(left)
        log.info(f"{type(model).__name__}, {count} block(s): {summary}.")
    return model


class Accelerated:
    """What the subclass of a block's class adds to it."""

    _chvit: tuple[Family, bool]  # and whether its output comes in a tuple
    _original: type

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self._original,), self.__getstate__()


def _blank(original: type) -> Any:
    return object.__new__(_subclass(original))


@functools.cache
def _subclass(original: type) -> type:
    """It keeps the name, by which libraries find the blocks to shard."""

    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        family, in_tuple = self._chvit
        is_eager = not torch.compiler.is_compiling()
        if is_eager and _turn.is_done:
            return arguments[:1] if in_tuple else arguments[0]
        if not _can_fuse(self, arguments, keywords):
            return original.forward(self, *arguments, **keywords)  # type: ignore[attr-defined]
        x, rope = arguments[0], keywords.get("rope")
        out = _in_stack(self, x) if rope is None and is_eager else None
        out = run_block(Parts(self, family), x, rope=rope) if out is None else out
        return (out,) if in_tuple else out

    return type(original.__name__, (Accelerated, original), {"forward": forward, "_original": original})


def _is_set(value: Any) -> bool:
    return value is not None and value is not False


def _can_fuse(block: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    x, *others = arguments or [None]  # Under torch.fx it is a proxy.
    if not isinstance(x, Tensor) or x.dim() != 3 or x.numel() == 0 or any(map(_is_set, others)):
        return False
    if any([_is_set(value) and name not in _HARMLESS for name, value in keywords.items()]):
        return False
    if _hides_a_hook(block):
        return False
    wants_maps = getattr(vars(find(block, block._chvit[0].attention)).get("config"), "_output_attentions", False)
    return not (wants_maps or torch.jit.is_tracing() or needs_the_formula(arguments[:1]))


def _hides_a_hook(block: Any) -> bool:
    return any([is_watched(find(block, path), "output_capturing_hook") for path in block._chvit[0].skipped])


class _Turn(threading.local):
    """While a stack calls its blocks and nobody looks between them, the first does the work of all."""

    blocks: Sequence[Any] = ()
    is_done = False


_turn = _Turn()


def _blocks_of(stack: nn.Module) -> list[Any]:
    lists = [stack] if isinstance(stack, nn.Sequential) else [x for x in stack.children() if type(x) is nn.ModuleList]
    return list(lists[0]) if len(lists) == 1 else []


def _enter_stack(stack: nn.Module, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
    if torch.compiler.is_compiling():
        return
    blocks, config = _blocks_of(stack), vars(stack).get("config")
    flags = *arguments, keywords.get("output_hidden_states"), getattr(config, "output_hidden_states", None)
    is_read = any(isinstance(flag, bool | list | tuple) and flag for flag in flags)
    recomputes = stack.training and any(vars(part).get("gradient_checkpointing") for part in (stack, *blocks))
    is_plain = not (is_read or recomputes) and all(map(_may_pass_over, blocks))
    _turn.blocks, _turn.is_done = blocks if is_plain else (), False


def _may_pass_over(block: Any) -> bool:
    return hasattr(block, "_chvit") and not (is_watched(block) or block._compiled_call_impl or _hides_a_hook(block))


def _leave_stack(*_: Any) -> None:
    if not torch.compiler.is_compiling():
        _turn.blocks, _turn.is_done = (), False


def _in_stack(block: nn.Module, x: Tensor) -> Tensor | None:
    blocks, _turn.blocks = _turn.blocks, ()
    if not blocks or block is not blocks[0]:
        return None
    out = run_stack([Parts(each, each._chvit[0]) for each in blocks], x)
    _turn.is_done = out is not None
    return out


def _check(block: nn.Module, family: Family) -> bool:
    """Hold the fused block to the block's own output, and say whether that comes in a tuple."""
    weight, name = first_weight(block), type(block).__name__
    if weight.is_meta or type(weight) not in (nn.Parameter, Tensor):
        raise InputError(
            "the model's weights are on the meta device, or sharded; load it, accelerate it, then shard it"
        )
    if not (family.norm1 and family.attention and family.norm2 and family.mlp):
        raise InputError(f"this version's {name} has other parts than accelerate knows; the model is unchanged")
    # Small tokens, so that the branches show beside them even behind a small LayerScale.
    shape = 2, 9, first_weight(find(block, family.norm1), weight.new_empty(weight.shape[-1])).shape[-1]
    x = (0.01 * torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")).to(weight)
    with evaluating(block):
        own, got = block.forward(x), run_block(Parts(block, family), x)
    expected = own if isinstance(own, Tensor) else own[0]
    error, update, size = (each.float().norm().item() for each in (got - expected, expected - x, x))
    eps = torch.finfo(weight.dtype).eps
    if error > max(1e-2, 8 * eps) * update + 4 * eps * size or got.isnan().any() != expected.isnan().any():
        raise InputError(
            f"a {name} gives another output on chvit's ops (relative error {error / max(update, 1e-30):.1e}), so it "
            "computes something that accelerate does not know; the model is unchanged"
        )
    return not isinstance(own, Tensor)


def _fused_parts(block: nn.Module, family: Family, has_rope: bool) -> tuple[str, ...]:
    """In evaluation, where no dropout is in the way."""
    with evaluating(block):
        parts = Parts(block, family)
    fused = parts.attends and not has_rope, parts.proj and not has_rope, parts.fc2
    return tuple(name for name, is_fused in zip(_PARTS, fused, strict=True) if is_fused)
