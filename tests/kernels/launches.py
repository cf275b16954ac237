"""Forward and backward launches of each Triton backend on meta tensors, for `tests.kernels.aot` to compile."""

import torch

from chvit_kernels import tiles
from chvit_kernels.attention.lengths import Lengths
from chvit_kernels.axial_attention.layout import Axes


def _empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def with_descriptors(wanted=True):
    """sm_90's tiles for attention and the linear layers, with or without tensor descriptors; None changes nothing."""
    table = tiles.table(90)["tiles"]
    keys = [key for key in table if wanted is not None and key.startswith(("attention", "linear", "mlp"))]
    changed = {key: table[key] | {"DESCRIPTORS": int(wanted)} for key in keys}
    if wanted:  # Its cap of 128 registers fits plain loads. Descriptors need a few more, which tuning may grant.
        changed["mlp_forward/half"]["maxnreg"] = 255
    return tiles.override(changed)


def _lengths(rows, sequences, max_seqlen=1569):
    return Lengths("", _empty(sequences + 1, dtype=torch.int32), None, rows, max_seqlen, needed=_empty(rows))


def attention(dtype, size, batches=((56_512, 64),), tf32=False, max_seqlen=1569, descriptors=None):
    from chvit_kernels.attention import triton_backend as launch

    torch.backends.cuda.matmul.fp32_precision = "tf32" if tf32 else "ieee"
    for rows, sequences in batches:
        args = (_empty(rows, 3, 6, size, dtype=dtype), _lengths(rows, sequences, max_seqlen), 0.125)
        with with_descriptors(descriptors):
            out, lse = launch.forward(*args)
            launch.backward(out, out, lse, *args)
    torch.backends.cuda.matmul.fp32_precision = "ieee"


def axial_attention(dtype, size, batches=((56_512, 64),), extra=1):
    from chvit_kernels.axial_attention import triton_backend as launch

    torch.backends.cuda.matmul.fp32_precision = "ieee"
    for rows, sequences in batches:
        axes = Axes(_lengths(rows, sequences), _empty(sequences, dtype=torch.int32), None, extra)
        args = (_empty(rows, 3, 6, size, dtype=dtype), axes, 0.125)
        out, lse = launch.forward(*args)
        launch.backward(out, out, lse, *args)


def clear_padding():
    from chvit_kernels.attention import triton_backend

    triton_backend.clear_padding(_empty(4097, 6, 64, dtype=torch.bfloat16), _empty(8, dtype=torch.int32))


def cls_attention(dtype, size, batches=((56_512, 64),)):
    from chvit_kernels.attention import triton_backend

    for rows, sequences in batches:
        kv, q = _empty(rows, 2, 6, size, dtype=dtype), _empty(sequences, 6, size, dtype=dtype)
        args = (kv, q, _lengths(rows, sequences), 0.125)
        out, lse = triton_backend.cls_forward(*args)
        triton_backend.cls_backward(out, out, lse, *args)


def patch_embed(dtype, size, pixels, batches=((288, 64),), chosen=0):
    from chvit_kernels.patch_embed import triton_backend as launch

    raw = not pixels.is_floating_point
    for planes, count in batches:
        args = (
            _empty(count, 8, 224, 224, dtype=pixels), _empty(384, size, size, dtype=dtype), _empty(384),
            _empty(8, 384), _empty(2, (224 // size) ** 2, 384), _empty(5, 384) if chosen else _empty(384),
            _empty(planes, 6, dtype=torch.int32), *([_empty(8)] * 2 if raw else [None] * 2), count,
            _empty(planes, chosen, dtype=torch.int32) if chosen else None, not raw,
        )  # fmt: skip
        launch.backward(launch.forward(*args), *args)


def layer_norm(dtype, width, batches=((56_512, 64),)):
    from chvit_kernels.chain import triton_backend as kernels

    for rows, _ in batches:
        weight, scale = _empty(width), _empty(rows) if width == 384 else None
        x, residual = _empty(rows, width, dtype=dtype), _empty(rows, width)
        normed, total, stats = kernels.norm_forward(x, residual, weight, weight, scale, 1e-6, dtype)
        kernels.norm_backward(normed, total, total, stats, weight, scale, dtype)


def linear(dtype, width, batches=((56_512, 64),), descriptors=None):
    from chvit_kernels.chain import triton_backend as kernels

    for rows, _ in batches:
        x, vector = _empty(rows, width, dtype=dtype), _empty(width)
        first, second = _empty(4 * width, width, dtype=dtype), _empty(width, 4 * width, dtype=dtype)
        with with_descriptors(descriptors):
            hidden, pre = kernels.hidden_forward(x, first, _empty(4 * width), True)
            kernels.hidden_backward(x, second, pre)
            kernels.fused_forward(hidden, second, vector, _empty(rows, width), vector, vector, _empty(rows), 1e-6)
            kernels.layer_backward(_empty(rows, 3 * width, dtype=dtype), x)
