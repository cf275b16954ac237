"""A run of equal pre-norm Transformer blocks, for eager code, where the host's time counts.

It launches the same steps as the ops do. But it checks, chooses its backends and casts its weights once for the whole
run, and each block is one node for autograd. Where that will not do, `accepts` says so, and the ops serve.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from chvit_kernels.attention import cls_op
from chvit_kernels.attention import op as varlen_op
from chvit_kernels.attention.lengths import Lengths
from chvit_kernels.axial_attention import op as axial_op
from chvit_kernels.axial_attention.layout import Axes
from chvit_kernels.backends import each_asked_for, is_recording
from chvit_kernels.chain import steps
from chvit_kernels.chain.choices import HIDDEN, LINEAR, LINEAR_NORM, NORM
from chvit_kernels.chain.layout import with_bias
from chvit_kernels.chain.passes import is_too_small
from chvit_kernels.dispatch import table_of_choices
from chvit_kernels.op import Op, Results, first_order, is_watched, needs_gradient, needs_the_formula
from chvit_kernels.runtime import Recycler, autocast_dtype, cast

_NAMES = tuple(op.name for op in (varlen_op.OP, axial_op.OP, cls_op.OP, LINEAR, HIDDEN, LINEAR_NORM, NORM))
_CAST = 5  # So many of the `Weights` take the dtype of the products.


class Weights(NamedTuple):
    """A block's parameters. It takes its input normed, and ends in the norm that follows it."""

    qkv: Any
    proj: Any
    fc1: Any
    fc2: Any
    qkv_bias: Any  # or None
    proj_bias: Any
    fc1_bias: Any
    fc2_bias: Any
    norm: Any
    norm_bias: Any
    next_norm: Any
    next_norm_bias: Any

    @classmethod
    def of(cls, qkv: tuple[Any, Any], *others: tuple[Any, Any]) -> "Weights":
        """From the weight and the bias, which may be None, of each layer and then of each norm."""
        proj, fc1, fc2, norm, next_norm = [with_bias(*pair) if pair[1] is None else pair for pair in others]
        return cls(qkv[0], proj[0], fc1[0], fc2[0], qkv[1], proj[1], fc1[1], fc2[1], *norm, *next_norm)


class Block(NamedTuple):
    weights: Weights
    heads: int
    scale: float
    eps: float
    next_eps: float


def accepts(normed: Tensor, stream: Tensor, blocks: Sequence[Block], factors: Tensor | None) -> bool:
    """Whether `run` may stand in for the ops on these inputs: ordinary tensors, and well-formed blocks of one form."""
    weights = [weight for block in blocks for weight in block.weights]
    tensors, asked = (normed, stream, factors, *weights), each_asked_for(_NAMES)
    has_kernels = stream.is_cpu or (stream.is_cuda and torch.version.hip is None)
    if is_watched(tensors) or needs_the_formula(tensors) or needs_gradient([factors]) or not has_kernels:
        return False
    first = blocks[0].weights
    if "reference" in asked.values() or is_too_small(asked[LINEAR.name], stream, first.proj):
        return False
    if any(x is None for x in first._replace(qkv_bias=0)) or len({block.heads for block in blocks}) > 1:
        return False
    width, units, device = stream.shape[1], first.fc1.shape[0], stream.device
    matrices, vectors = [(3 * width, width), (width, width), (units, width), (width, units)], [3 * width, width, units]
    shapes = [*matrices, *((size,) for size in [*vectors, *[width] * 5])]
    wanted = [None if x is None else (shape, x.dtype, device) for x, shape in zip(first, shapes, strict=True)]
    return [None if x is None else (x.shape, x.dtype, x.device) for x in weights] == wanted * len(blocks)


def run(
    normed: Tensor,
    stream: Tensor,
    blocks: Sequence[Block],
    layout: Lengths | Axes,
    factors: Tensor | None,
    closing: torch.dtype | None = None,
    first_only: bool = False,
) -> tuple[Tensor, Tensor]:
    """The residual `stream` [T, D] and its norm -> the next norm of the stream after `blocks`, and that stream.

    `factors` [2 * blocks, T] are those of drop-path. `closing` is the dtype of the last norm, if it closes the model.
    With `first_only`, the last block computes only the first row of each sequence: [B, D].
    """
    dtype, asked, recycler = autocast_dtype(normed), each_asked_for(_NAMES), Recycler(outputs=True)
    normed, rows = cast(normed, dtype), [None] * (2 * len(blocks)) if factors is None else factors.contiguous().unbind()
    form = factors is None, closing, first_only, torch.is_grad_enabled(), *blocks[0][1:], *asked.values()
    shared = _Shared(layout.checked(), asked, table_of_choices(normed, stream, layout, *blocks[0].weights, *form))
    for index, (block, casts) in enumerate(zip(blocks, _casts(blocks, dtype), strict=True)):
        last = index == len(blocks) - 1
        first = shared.lengths.cu[:-1] if last and first_only else None
        scales = _take(rows[2 * index], first), _take(rows[2 * index + 1], first)
        call = _Call(shared, block, casts, *scales, first, closing if last else None)
        if needs_gradient((normed, stream, *block.weights)):
            normed, stream = _Node.apply(call, normed, stream, *block.weights)
        else:
            # The first block chooses the backends, and the last may differ from the others.
            with recycler if 0 < index < len(blocks) - 1 and not torch.is_grad_enabled() else nullcontext():
                normed, stream = _add_attention(call, normed, stream)[:2]
                normed, stream = _add_mlp(call, normed, stream, keep=False)[:2]
    return normed, stream


def _casts(blocks: Sequence[Block], dtype: torch.dtype) -> list[Any]:
    """For each block, its first weights in `dtype`. One launch casts those of all blocks."""
    columns: list[Any] = list(zip(*(block.weights[:_CAST] for block in blocks), strict=True))
    sources, targets = [], []
    for at, column in enumerate(columns):
        if column[0] is not None and column[0].dtype != dtype:
            columns[at] = column[0].new_empty((len(column), *column[0].shape), dtype=dtype).unbind()
            sources += column
            targets += columns[at]
    if sources:
        with torch.no_grad():
            torch._foreach_copy_(targets, sources)
    return list(zip(*columns, strict=True))


def _take(rows: Any, first: Tensor | None) -> Any:
    return rows if rows is None or first is None else rows.index_select(0, first)


class _Shared:
    """What the blocks of a run share: the layout, and each step's backend, as found for the first block."""

    has_node = False

    def __init__(self, layout: Lengths | Axes, asked: Mapping[str, str], chosen: dict[Any, Callable[..., Any]]) -> None:
        self.layout, self._asked, self.chosen, self.recycler = layout, asked, chosen, Recycler()
        self.op, self.lengths = (axial_op.OP, layout.lengths) if isinstance(layout, Axes) else (varlen_op.OP, layout)

    def needing(self, factors: Tensor | None) -> Lengths | Axes:
        return self.lengths.needing(factors) if self.layout is self.lengths else self.layout

    def step(self, step: steps.ChainStep, *inputs: Any) -> Any:
        key = step, inputs[0].shape, inputs[1].shape
        if (chosen := self.chosen.get(key)) is None:
            chosen = self.chosen[key] = step.select(self._asked[step.op], *inputs)
        return chosen(*inputs)

    def attention(self, op: Op, direction: str, args: Sequence[Any], *before: Tensor) -> Any:
        if (chosen := self.chosen.get((op, direction))) is None:
            backend = op.select(self._asked[op.name], *args, direction=direction)
            chosen = self.chosen[op, direction] = getattr(backend, direction)
        return chosen(*before, *args)


class _Call(NamedTuple):
    """One block's turn. The scales are drop-path's factors per row; `first` lists the only rows to compute, if any."""

    shared: _Shared
    block: Block
    casts: Any
    attention_scale: Tensor | None
    mlp_scale: Tensor | None
    first: Tensor | None
    closing: torch.dtype | None


def _add_attention(call: _Call, normed: Tensor, stream: Tensor) -> tuple[Any, ...]:
    """The second norm and the stream, then what the backward pass needs."""
    shared, block, (weight, proj, _, _, bias), scale, _, first, _ = call
    (rows, width), w, q = normed.shape, block.weights, None
    heads = block.heads, width // block.heads
    if first is None:
        packed = shared.step(steps.multiply, normed, weight, bias).view(rows, 3, *heads)
        out, lse = shared.attention(shared.op, "forward", (packed, shared.needing(scale), block.scale))
    else:
        for_q, for_kv = (None, None) if bias is None else (bias[:width], bias[width:])
        q = shared.step(steps.multiply, _take(normed, first), weight[:width], for_q).view(first.shape[0], *heads)
        packed = shared.step(steps.multiply, normed, weight[width:], for_kv).view(rows, 2, *heads)
        out, lse = shared.attention(cls_op.OP, "forward", (packed, q, shared.lengths, block.scale))
    norm = _take(stream, first), w.norm, w.norm_bias, scale, block.eps
    return *shared.step(steps.multiply_add_norm, out.flatten(1), proj, w.proj_bias, *norm), packed, q, out, lse


def _add_mlp(call: _Call, normed: Tensor, stream: Tensor, keep: bool) -> tuple[Any, ...]:
    """The next norm and the stream, then what the backward pass needs."""
    shared, block, (_, _, fc1, fc2, _), _, scale, _, closing = call
    w, step = block.weights, shared.step
    hidden, pre = step(steps.hidden, normed, fc1, w.fc1_bias, keep)
    norm = stream, w.next_norm, w.next_norm_bias, scale, block.next_eps
    if closing is None:
        return *step(steps.multiply_add_norm, hidden, fc2, w.fc2_bias, *norm), pre
    return *step(steps.add_norm, cast(step(steps.multiply, hidden, fc2, w.fc2_bias), closing), *norm, closing), pre


def _mlp_backward(shared: _Shared, needed: Weights, d_normed: Tensor, d_stream: Tensor, *saved: Any) -> tuple[Any, ...]:
    """The gradients of the input and the stream; of fc1, fc2 and the bias of fc1; and the sums of the norm's pass."""
    (x, total, stats, pre, fc1, fc2, norm, scale), step = saved, shared.step
    d_y, d_stream, sums = step(steps.norm_backward, d_normed, d_stream, total, stats, norm, scale, x.dtype)
    d_pre, hidden, d_fc1_bias = step(steps.hidden_backward, d_y, fc2, pre)
    d_fc2 = step(steps.weight_gradient, d_y, hidden) if needed.fc2 else None
    d_fc1 = step(steps.weight_gradient, d_pre, x) if needed.fc1 else None
    return step(steps.multiply, d_pre, fc1.T, None), d_stream, d_fc1, d_fc2, d_fc1_bias, sums


def _attention_backward(
    shared: _Shared, needed: Weights, score_scale: float, d_normed: Tensor, d_stream: Tensor, *saved: Any
) -> tuple[Any, ...]:
    """The gradients of the input and the stream; of qkv, proj and the bias of qkv; and the sums of the norm's pass."""
    (x, total, stats, packed, q, out, lse, weight, proj, norm, scale, first), step = saved, shared.step
    d_y, d_stream, sums = step(steps.norm_backward, d_normed, d_stream, total, stats, norm, scale, x.dtype)
    d_proj = step(steps.weight_gradient, d_y, out.flatten(1)) if needed.proj else None
    before = step(steps.multiply, d_y, proj.T, None).view(out.shape), out, lse

    def through_layer(d_rows: Tensor, rows: Tensor, part: Tensor) -> tuple[Any, ...]:
        d_rows, d_part, d_bias = d_rows.flatten(1), None, None
        if needed.qkv_bias:
            d_part, d_bias = step(steps.layer_backward, d_rows, rows)
        elif needed.qkv:
            d_part = step(steps.weight_gradient, d_rows, rows)
        return step(steps.multiply, d_rows, part.T, None), d_part, d_bias

    if first is None:
        d_packed = shared.attention(shared.op, "backward", (packed, shared.needing(scale), score_scale), *before)
        d_x, d_weight, d_bias = through_layer(d_packed, x, weight)
        return d_x, d_stream, d_weight, d_proj, d_bias, sums
    d_packed, d_q = shared.attention(cls_op.OP, "backward", (packed, q, shared.lengths, score_scale), *before)
    d_first, *of_q = through_layer(d_q, _take(x, first), weight[: x.shape[1]])
    d_x, *of_kv = through_layer(d_packed, x, weight[x.shape[1] :])
    d_weight, d_bias = (None if parts[0] is None else torch.cat(parts) for parts in zip(of_q, of_kv, strict=True))
    d_stream = d_stream.new_zeros(x.shape).index_add_(0, first, d_stream)
    return d_x.index_add_(0, first, d_first), d_stream, d_weight, d_proj, d_bias, sums


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, normed: Tensor, stream: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        middle, *of_attention = _add_attention(call, normed, stream)
        out, *of_mlp = _add_mlp(call, middle, of_attention[0], keep=True)
        (qkv, proj, fc1, fc2, _), w = call.casts, call.block.weights
        ctx.shared, ctx.score_scale, ctx.is_first = call.shared, call.block.scale, not call.shared.has_node
        call.shared.has_node = True
        ctx.save_for_backward(
            middle, *of_mlp, fc1, fc2, w.next_norm, call.mlp_scale,
            normed, *of_attention, qkv, proj, w.norm, call.attention_scale, call.first,
        )  # fmt: skip
        return out, of_mlp[0]

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> Results:
        saved, needed = ctx.saved_tensors, Weights(*ctx.needs_input_grad[3:])
        if is_recording():
            ctx.shared.chosen = {}

        def gradients() -> Results:
            *d_middle, d_fc1, d_fc2, d_fc1_bias, late = _mlp_backward(ctx.shared, needed, *d_outputs, *saved[:8])
            *d_inputs, d_qkv, d_proj, d_qkv_bias, early = _attention_backward(
                ctx.shared, needed, ctx.score_scale, *d_middle, *saved[8:]
            )
            (*d_norm, d_proj_bias), (*d_next_norm, d_fc2_bias) = early.unbind(), late.unbind()
            biases = d_qkv_bias, d_proj_bias, d_fc1_bias, d_fc2_bias
            return None, *d_inputs, d_qkv, d_proj, d_fc1, d_fc2, *biases, *d_norm, *d_next_norm

        with ctx.shared.recycler:
            found = first_order("a block", gradients, *d_outputs, *saved)  # The saved stream depends on every input.
        if ctx.is_first:  # A loss that is kept keeps these nodes.
            ctx.shared.recycler.workspaces.clear()
        return found
