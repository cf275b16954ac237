"""Where a model looks: CLS attention and class-specific relevance, as a map for each channel.

Relevance is the gradient-weighted rollout of Chefer et al. (2021). With A a block's attention and s the logit,

    R = (I + M_last) ... (I + M_first),    M = the mean over the heads of max(0, A * ds/dA).

Only CLS's row of R is wanted, so that row is carried from the last block to the first. ds/dA is (ds/dO) V^T for the
attention's output O, so M is rebuilt from tensors [L, D], a few of its rows at a time, and never held whole. A gated
pool counts as one more block, whose only query is CLS's.

The logit does not change when the input of the last LayerNorm is scaled. So where a model is sure, the plain gradient
is near 0 along the very direction that made it sure. By default that norm's spread is taken as a constant.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from chvit.errors import InputError
from chvit.models.layers import calls
from chvit.models.layers.readout import GatedPool
from chvit.models.official_methods import OfficialMethods
from chvit.models.parts import changed, evaluating
from chvit.trained.model import Channels, TrainedModel
from chvit.trained.probed import ProbedModel
from chvit_kernels.axial_attention.reference import sees
from chvit_kernels.runtime import wide

_TOKENS_PER_PASS = 8192
_SCORES_AT_ONCE = 1 << 23

Target = int | str | Sequence[int | str] | Tensor | None


def backbone_of(model: nn.Module) -> Any:
    backbone = model.backbone if isinstance(model, TrainedModel) else model
    if not isinstance(backbone, OfficialMethods):
        raise InputError(f"the model is a {type(backbone).__name__}; only a ChannelViT or a ViT can be explained")
    if isinstance(model, ProbedModel) and model.readout != "cls":
        raise InputError(f"this probe reads `{model.readout}`, and only one with --readout cls can be explained")
    return backbone


def cls_attention(model: nn.Module, x: Tensor, mask: Tensor | None = None, *, channels: Channels = None) -> Tensor:
    """What CLS attends to in the last block, for each head: [B, heads, m, H // P, W // P].

    `x` [B, m, H, W], `mask` and `channels` are as the model takes them. A plane outside `mask` gets 0. A ViT has one
    map for all channels, so m is 1. A head's values add up to 1, less what CLS gives itself and any memory
    tokens.
    """
    backbone = backbone_of(model)
    block = backbone.blocks[-1]

    def rows(part: Tensor, keep: Tensor, _: Tensor) -> Tensor:
        with _recording([(block.attn.qkv, block.attn.proj)]) as records:
            model(part, mask=keep, channels=channels)
        count = _sequences(backbone, keep)
        with torch.autocast(x.device.type, enabled=False):
            q, k, _ = _by_head(records[0].qkv, count, 3, block.attn.num_heads)
            return (q[:, :, :1] @ k.mT * block.attn.scale).softmax(-1)[:, :, 0] * (len(part) / count)

    return _as_maps(model, x, mask, rows, block.attn.num_heads)


def relevance(
    model: nn.Module,
    x: Tensor,
    target: Target = None,
    mask: Tensor | None = None,
    *,
    channels: Channels = None,
    plain_gradient: bool = False,
) -> Tensor:
    """How much each patch of each channel speaks for a class: [B, m, H // P, W // P], 0 or more.

    `target` is a class's number or name, or one for each image; by default, the predicted class.
    `plain_gradient` differentiates the last norm's spread too. The rest is as for `cls_attention`.
    """
    backbone = backbone_of(model)
    calls.check_images(x, 4, backbone.patch_embed.patch_size)
    targets = None if target is None else class_ids(model, target, len(x))
    class_count(model)
    size, extra = backbone.patch_embed.patch_size, backbone.num_extra_tokens
    axial = backbone.reads == "tokens" and backbone.attention == "axial"
    pattern = partial(sees, patches=(x.shape[2] // size) * (x.shape[3] // size), extra=extra) if axial else None
    holds_spread = not plain_gradient and isinstance(backbone.norm, nn.LayerNorm)
    watched = [(block.attn.qkv, block.attn.proj) for block in backbone.blocks]
    watched += [(backbone.pool.kv, backbone.pool.proj)] if backbone.gated_pool else []

    def rows(part: Tensor, keep: Tensor, images: Tensor) -> Tensor:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            changed([backbone.blocks], "checkpointing", True),
            _recording(watched) as layers,
            backbone.norm.register_forward_hook(_with_constant_spread) if holds_spread else nullcontext(),
        ):
            logits = model(part.clone(), mask=keep, channels=channels)
            logits = logits if isinstance(model, TrainedModel) else backbone.head(logits)
            chosen = logits.argmax(1) if targets is None else targets[images].to(logits.device)
            score = logits.gather(1, chosen[:, None]).sum()
            grads = list(torch.autograd.grad(score, [one.attended for one in layers]))
        count = _sequences(backbone, keep)
        with torch.autocast(x.device.type, enabled=False):
            row = grads[0].new_zeros(count, len(layers[0].qkv) // count, dtype=wide(grads[0].dtype))
            row[:, 0] = 1
            if backbone.gated_pool:
                row[:, extra:] = _through_pool(backbone.pool, layers.pop().qkv, grads.pop(), extra)
            for block, layer, grad in reversed(list(zip(backbone.blocks, layers, grads, strict=True))):
                row = _through_block(row, layer.qkv, grad, block.attn.num_heads, block.attn.scale, pattern)
        return row[:, None]

    return _as_maps(model, x, mask, rows, 1)[:, 0]


def _sequences(backbone: Any, keep: Tensor) -> int:
    return int(keep.sum()) if backbone.reads == "tokens" and backbone.attention == "isolated" else len(keep)


def _with_constant_spread(norm: nn.LayerNorm, arguments: tuple[Tensor], output: Tensor) -> Tensor:
    """The norm's output, with the gradient that it would have if the standard deviation were a constant."""
    variance, mean = torch.var_mean(arguments[0], -1, correction=0, keepdim=True)
    normed = (arguments[0] - mean) * (variance.detach() + norm.eps).rsqrt()
    normed = normed if norm.weight is None else normed * norm.weight
    return output.detach() + (normed - normed.detach())


def _through_block(
    row: Tensor, qkv: Tensor, grad: Tensor, heads: int, scale: float, pattern: Callable[..., Tensor] | None = None
) -> Tensor:
    """row (I + M), for `row` [B, L]. `grad` is ds/dO: of every token, or of CLS alone where the rest have none.

    `pattern(query, key)` says which places attend to which, where not all do.
    """
    images, length = row.shape
    (q, k, v), (grad,) = _by_head(qkv, images, 3, heads), _by_head(grad, images, 1, heads)
    queries, step = grad.shape[2], max(1, _SCORES_AT_ONCE // (images * heads * length))
    result, place = row.clone(), torch.arange(length, device=row.device)
    for start in range(0, queries, step):
        part = slice(start, min(start + step, queries))
        scores = scale * q[:, :, part] @ k.mT
        if pattern is not None:
            scores.masked_fill_(~pattern(place[part, None], place), -torch.inf)
        weighted = scores.softmax(-1).mul_(grad[:, :, part] @ v.mT).clamp_(min=0)
        result += (row[:, None, None, part] @ weighted).mean((1, 2))
    return result


def _through_pool(pool: GatedPool, kv: Tensor, grad: Tensor, extra: int) -> Tensor:
    """M of the pool's query, on the patch tokens: [B, L - extra]. `grad` [B, D] is ds/dO."""
    images, heads = len(grad), pool.num_heads
    k, v = (part[:, :, extra:] for part in _by_head(kv, images, 2, heads))
    (q,), (grad,) = _by_head(pool.query, 1, 1, heads), _by_head(grad, images, 1, heads)
    return ((pool.scale * q @ k.mT).softmax(-1) * (grad @ v.mT)).clamp(min=0).mean((1, 2))


def _by_head(rows: Tensor, images: int, parts: int, heads: int) -> tuple[Tensor, ...]:
    """[B * L, parts * D] as `parts` tensors [B, heads, L, d]."""
    split = rows.detach().to(wide(rows.dtype)).unflatten(0, (images, -1)).unflatten(2, (parts, heads, -1))
    return split.permute(2, 0, 3, 1, 4).contiguous().unbind()


def class_count(model: nn.Module) -> int:
    count = len(model.class_names) if isinstance(model, TrainedModel) else getattr(model.head, "out_features", 0)
    if not count:
        raise InputError("relevance is for a class, and this model has none; `chvit probe` gives it a classifier")
    return count


def class_ids(model: nn.Module, target: Target, images: int) -> Tensor:
    """`target` as int64 [images]."""
    count, names = class_count(model), model.class_names if isinstance(model, TrainedModel) else []
    given: Any = target.tolist() if hasattr(target, "tolist") else target  # type: ignore[union-attr]
    given = list(given) if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    if len(given) not in (1, images):
        raise InputError(f"there are {len(given)} classes for {images} images; give one, or one for each image")
    ids = [names.index(one) if isinstance(one, str) and one in names else one for one in given]
    ids = [int(one) if isinstance(one, str) and one.isdecimal() else one for one in ids]  # A flag is text.
    for one in ids:
        if type(one) is not int or not 0 <= one < count:
            known = f", or one of {', '.join(names[:20])}{', ...' if count > 20 else ''}" if names else ""
            raise InputError(f"the model has no class {one!r}; give a number from 0 to {count - 1}{known}")
    return torch.tensor(ids, dtype=torch.int64).expand(images)


def _as_maps(
    model: nn.Module, x: Tensor, mask: Tensor | None, rows: Callable[[Tensor, Tensor, Tensor], Tensor], maps: int
) -> Tensor:
    """Lay `rows(images, their mask, their numbers)`, which is [sequences, maps, L], out on each plane's grid.

    Each call gets images of one length, whose packed tokens are a dense batch in their own order.
    """
    backbone = backbone_of(model)
    patch = backbone.patch_embed.patch_size
    calls.check_images(x, 4, patch)
    keep, grid = calls.available_planes(mask, *x.shape[:2]), (x.shape[2] // patch, x.shape[3] // patch)
    planes = keep if backbone.reads == "tokens" else keep.new_ones(len(x), 1)
    result = backbone.pos_embed.new_zeros(*planes.shape, maps, *grid, dtype=wide(backbone.pos_embed.dtype))
    counts = planes.sum(1)
    with evaluating(model):
        for count in counts.unique().tolist():
            at_once = max(1, _TOKENS_PER_PASS // (1 + count * grid[0] * grid[1]))
            for images in (counts == count).nonzero()[:, 0].split(at_once):
                found = rows(x.detach()[images], keep[images], images)[:, :, backbone.num_extra_tokens :]
                found = found.unflatten(2, (-1, *grid))
                image, plane = planes[images].nonzero().T
                result[images[image], plane] = found.transpose(1, 2).flatten(0, 1)
    return result.transpose(1, 2).contiguous()


@dataclass
class _Record:
    """What went into one attention, [T, 3D] or the pool's [T, 2D], and what came out, [T, D] or CLS's alone."""

    qkv: Tensor
    attended: Any = None


@contextmanager
def _recording(layers: Sequence[tuple[nn.Module, nn.Module]]) -> Iterator[list[_Record]]:
    """`layers` are those before and after each attention, in the order in which they run."""
    records: list[_Record] = []

    def after_qkv(module: nn.Module, arguments: Any, qkv: Tensor) -> None:
        if torch.is_grad_enabled() and not qkv.requires_grad:  # the model is frozen
            qkv.requires_grad_()
        if len(records) < len(layers):  # after that, the backward pass is recomputing them
            records.append(_Record(qkv.detach()))

    def before_proj(module: nn.Module, arguments: tuple[Tensor]) -> None:
        if records[-1].attended is None:
            records[-1].attended = arguments[0]

    with ExitStack() as hooks:
        for qkv, proj in layers:
            hooks.enter_context(qkv.register_forward_hook(after_qkv))
            hooks.enter_context(proj.register_forward_pre_hook(before_proj))
        yield records
