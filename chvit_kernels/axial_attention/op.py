"""`axial_attention`: checks, dispatch and autograd."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from chvit_kernels.attention.lengths import READS_LENGTHS, Lengths, check_form
from chvit_kernels.axial_attention import reference, torch_backend
from chvit_kernels.axial_attention.layout import Axes
from chvit_kernels.backends import Backend, Dispatcher, Trial, accepts_all, lazy_backend, refuse_second_derivative
from chvit_kernels.checks import check_devices, check_float
from chvit_kernels.runtime import autocast_dtype, random_like, triton_declines

_OP = "axial_attention"


def axial_attention(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    patches: int | Tensor,
    *,
    extra: int = 1,
    scale: float | None = None,
    backend: str = "auto",
    cu_seqlens_host: Tensor | None = None,
    patches_host: Tensor | None = None,
) -> Tensor:
    """Attention within planes and across them, in each of the sequences packed in `qkv`: [T, 3, H, d] -> [T, H, d].

    A sequence is empty, or holds `extra` rows such as CLS and then any number of planes of `patches` rows each.
    `patches` is one number, or int32 [B] with one for each sequence. An extra row sees its whole sequence. Any other
    sees the extra rows, its own plane, and the row at its place in each other plane. `patches_host` is a copy of a
    tensor `patches` on the CPU. The other arguments, and the padding, are as in `varlen_attention`.
    """
    check_float(_OP, "qkv", qkv)
    if qkv.dim() != 4 or qkv.shape[1] != 3 or qkv.shape[2] == 0 or qkv.shape[3] == 0:
        raise ValueError(f"{_OP}: qkv has shape {list(qkv.shape)}; it needs [T, 3, H, d]")
    check_form(_OP, cu_seqlens, cu_seqlens_host)
    for name, value in ("max_seqlen", max_seqlen), ("extra", extra):
        if not isinstance(value, int | torch.SymInt):
            raise TypeError(f"{_OP}: {name} is a {type(value).__name__}; it needs to be a Python int")
    if extra < 1:
        raise ValueError(f"{_OP}: extra is {extra}; it needs to be 1 or more")
    sizes, host = _per_sequence(patches, patches_host, cu_seqlens)
    check_devices(_OP, qkv=qkv, cu_seqlens=cu_seqlens, patches=sizes)

    backend = DISPATCHER.request(backend, qkv)
    qkv = qkv.to(autocast_dtype(qkv))
    scale = qkv.shape[3] ** -0.5 if scale is None else float(scale)
    layout = cu_seqlens.contiguous(), cu_seqlens_host, sizes.contiguous(), host, max_seqlen, extra
    if backend != "reference":
        return _forward(qkv, *layout, scale, backend)[0]
    if not torch.compiler.is_compiling() and not torch._C._are_functorch_transforms_active():
        _axes(qkv, *layout).checked()
    return reference.axial_attention(qkv, cu_seqlens, max_seqlen, sizes, extra, scale)


def _per_sequence(patches: Any, host: Any, cu_seqlens: Tensor) -> tuple[Tensor, Tensor | None]:
    """`patches` as int32 [B], and its copy on the CPU if there is one."""
    shape = (cu_seqlens.shape[0] - 1,)
    if isinstance(patches, int | torch.SymInt):
        if patches < 1:
            raise ValueError(f"{_OP}: patches is {patches}; it needs to be 1 or more")
        return cu_seqlens.new_full(shape, patches), cu_seqlens.new_full(shape, patches, device="cpu")
    if not isinstance(patches, Tensor) or patches.dtype != torch.int32 or patches.shape != shape:
        got = f"{patches.dtype} {list(patches.shape)}" if isinstance(patches, Tensor) else f"a {type(patches).__name__}"
        raise TypeError(f"{_OP}: patches is {got}; it needs a Python int, or int32 {list(shape)}")
    if host is not None and not (
        isinstance(host, Tensor) and host.is_cpu and (host.dtype, host.shape) == (torch.int32, shape)
    ):
        raise ValueError(f"{_OP}: patches_host needs to be a copy of patches on the CPU, int32 {list(shape)}")
    return patches, host


def _axes(
    qkv: Tensor, cu: Tensor, cu_host: Tensor | None, patches: Tensor, host: Tensor | None, max_seqlen: int, extra: int
) -> Axes:
    return Axes(Lengths(_OP, cu, cu_host, qkv.shape[0], max_seqlen), patches, host, extra)


_INPUTS = (
    "Tensor qkv, Tensor cu, Tensor? cu_host, Tensor patches, Tensor? patches_host, SymInt max_seqlen, SymInt extra, "
    "float scale, str backend"
)


@torch.library.custom_op("chvit::axial_attention", mutates_args=(), schema=f"({_INPUTS}) -> (Tensor, Tensor)")
def _forward(qkv: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *layout, scale, backend = rest
    args = (qkv, _axes(qkv, *layout).checked(), scale)
    return DISPATCHER.select(backend, *args).forward(*args)


@_forward.register_fake
def _(qkv: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows, _, heads, size = qkv.shape  # type: ignore[assignment]
    lse = qkv.new_empty((heads, rows), dtype=torch.promote_types(qkv.dtype, torch.float32))
    return qkv.new_empty((rows, heads, size)), lse


@torch.library.custom_op(
    "chvit::axial_attention_backward",
    mutates_args=(),
    schema=f"(Tensor d_out, Tensor out, Tensor lse, {_INPUTS}) -> Tensor",
)
def _backward(d_out: Tensor, out: Tensor, lse: Tensor, qkv: Tensor, *rest: Any) -> Tensor:
    *layout, scale, backend = rest
    args = (qkv, _axes(qkv, *layout), scale)
    return DISPATCHER.select(backend, *args).backward(d_out, out, lse, *args)


@_backward.register_fake
def _(d_out: Tensor, out: Tensor, lse: Tensor, qkv: Tensor, *_: Any) -> Tensor:
    return qkv.new_empty(qkv.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.constants = inputs[5:]
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*output, *inputs[:5])


def _differentiate(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return _backward(d_out, *ctx.saved_tensors, *ctx.constants), *[None] * 8


_forward.register_autograd(_differentiate, setup_context=_save)
_backward.register_autograd(refuse_second_derivative(_OP))


def _triton_declines(qkv: Tensor, axes: Axes, scale: float) -> str | None:
    if qkv.shape[3] > 128:
        return f"the head size is {qkv.shape[3]}, and it takes up to 128"
    if scale <= 0:
        return f"the scale is {scale}, and it needs a positive one"
    return triton_declines(qkv.device, qkv.dtype)


def _shape_class(qkv: Tensor, axes: Axes, scale: float) -> str:
    return f"{qkv.dtype}, {qkv.shape[2]} heads of {qkv.shape[3]}, {axes.shape_class()}"


def _trial(qkv: Tensor, axes: Axes, scale: float) -> Trial:
    draw = random_like(qkv.device)
    qkv, d_out, scale, axes = draw(qkv), draw(qkv[:, 0]), qkv.shape[3] ** -0.5, axes.for_trial()
    args, padding = (qkv, axes, scale), slice(axes.lengths.edges[-1], None)
    qkv[padding] = d_out[padding] = torch.nan  # No backend may let these reach a result.
    by_length = sorted(axes.grids, key=lambda found: found[1].length)

    def run(backend: Backend) -> tuple[Tensor, Tensor, Tensor]:
        out, lse = backend.forward(*args)
        return out, lse, backend.backward(d_out, out, lse, *args)

    def pairs(results: tuple[Tensor, Tensor, Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        out, lse, d_qkv = results
        yield from ((x[padding], torch.zeros_like(x[padding], dtype=torch.float32)) for x in (out, d_qkv))
        # The masked formula would take too much memory here. The tests hold the torch backend in float64 to it.
        for start, grid in sorted({*by_length[:1], *by_length[-1:], *axes.grids[-1:]}):
            rows = slice(start, start + grid.length)
            alone = qkv[rows].double(), _on_host([grid.length], [grid.patches], grid.extra, torch.device("cpu")), scale
            exact = torch_backend.forward(*alone)
            yield from zip((out[rows], lse[:, rows]), exact, strict=True)
            d_exact = torch_backend.backward(d_out[rows].double(), exact[0], exact[1], *alone)
            yield from zip(d_qkv[rows].unbind(1), d_exact.unbind(1), strict=True)

    return Trial(run, pairs, qkv.dtype)


def _on_host(lengths: list[int], patches: list[int], extra: int, device: torch.device) -> Axes:
    edges = torch.tensor([0, *lengths], device="cpu").cumsum(0).int()
    sizes = torch.tensor(patches, dtype=torch.int32, device="cpu")
    return Axes(Lengths(_OP, edges.to(device), edges, sum(lengths), max(lengths)), sizes.to(device), sizes, extra)


def _example(device: torch.device, dtype: torch.dtype) -> tuple[Any, ...]:
    return torch.zeros(98, 3, 2, 64, device=device, dtype=dtype), _on_host([81, 17], [16, 16], 1, device), 0.125


DISPATCHER = Dispatcher(
    _OP,
    {
        "triton": lazy_backend("chvit_kernels.axial_attention.triton_backend", _triton_declines),
        "torch": Backend(accepts_all, torch_backend.forward, torch_backend.backward, READS_LENGTHS),
    },
    _shape_class,
    _trial,
    _example,
)
