"""`scale_attention`: its checks, and its backends."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from chvit_kernels.backends import Backend, accepts_all, lazy_backend
from chvit_kernels.checks import check_devices, check_float, check_shape
from chvit_kernels.op import Op
from chvit_kernels.runtime import autocast_dtype, bucket, cast, triton_declines
from chvit_kernels.scale_attention import cuda, reference, torch_backend
from chvit_kernels.scale_attention.layout import split
from chvit_kernels.trial import Maker

_OP = "scale_attention"
_TRITON_MAX = 128  # tokens, and head size
TRITON_LARGE_TILE_BYTES = 128 * 1024  # of shared memory, for 16-bit tiles of 128 x 128. All others fit every GPU.


def scale_attention(qkv: Tensor, *, scale: float | None = None, backend: str = "auto") -> Tensor:
    """`softmax(scale * q k^T) v` over the S tokens of each patch: [..., S, 3, H, d] -> [..., S, H, d].

    The axis of 3 holds q, k and v, as a linear layer's output has them. `scale` defaults to `d ** -0.5`.
    """
    _check_packed("qkv", qkv, 3)
    return _attend(qkv, None, scale, backend).view(*qkv.shape[:-3], *qkv.shape[-2:])


def first_token_attention(q: Tensor, kv: Tensor, *, scale: float | None = None, backend: str = "auto") -> Tensor:
    """Scale attention for one query of each patch: q [..., H, d] and kv [..., S, 2, H, d] -> [..., H, d]."""
    _check_packed("kv", kv, 2)
    check_shape(_OP, "q", q, (*kv.shape[:-4], *kv.shape[-2:]))
    check_devices(_OP, kv=kv, q=q)
    if autocast_dtype(q) != autocast_dtype(kv):
        raise TypeError(f"{_OP}: q is {q.dtype}; it needs to be {kv.dtype}, like kv")
    query = q.reshape(math.prod(q.shape[:-2]), 1, *q.shape[-2:]).to(autocast_dtype(q))
    return _attend(kv, query, scale, backend).view(q.shape)


def _check_packed(name: str, x: Tensor, parts: int) -> None:
    check_float(_OP, name, x)
    if x.dim() < 4 or x.shape[-3] != parts or x.shape[-4] == 0 or x.shape[-1] == 0:
        raise ValueError(
            f"{_OP}: {name} has shape {list(x.shape)}; it needs [..., S, {parts}, H, d] with S and d of 1 or more "
            f"(the CUDA kernel takes S up to {cuda.MAX_TOKENS} and d of 32, 64 or 128)"
        )


def _attend(packed: Tensor, query: Tensor | None, scale: float | None, backend: str) -> Tensor:
    scale = packed.shape[-1] ** -0.5 if scale is None else float(scale)
    packed = cast(packed.reshape(math.prod(packed.shape[:-4]), *packed.shape[-4:]), autocast_dtype(packed))
    backend = OP.request(backend, packed, query)
    if backend == "reference":
        return reference.scale_attention(packed, query, scale)
    return OP(packed, query, scale, backend)


def _triton_declines(packed: Tensor, query: Tensor | None, scale: float) -> str | None:
    patches, tokens, _, heads, head_size = packed.shape
    if max(tokens, head_size) > _TRITON_MAX:
        return f"S is {tokens} and the head size {head_size}, and it takes up to {_TRITON_MAX} of each"
    if patches * heads >= 2**31:
        return f"there are {patches * heads:,} patches x heads, and it takes fewer than 2^31"
    if reason := triton_declines(packed.device, packed.dtype):
        return reason
    if min(tokens, head_size) > 64 and (packed.dtype == torch.float32 or not _has_large_tiles(packed.device)):
        return f"in {packed.dtype}, S or the head size must be 64 or less for the tiles to fit in shared memory"
    return None


def _has_large_tiles(device: torch.device) -> bool:
    if device.type != "cuda":
        return True
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.shared_memory_per_block_optin >= TRITON_LARGE_TILE_BYTES


def _shape_class(packed: Tensor, query: Tensor | None, scale: float) -> str:
    patches, tokens, _, heads, head_size = packed.shape
    queries = "all" if query is None else "one"
    return f"{packed.dtype}, ~{bucket(patches)} patches of {tokens}, {heads} heads of {head_size}, {queries} querying"


def _sample(make: Maker, packed: Tensor, query: Tensor | None, scale: float) -> Sequence[Any]:
    patches = make.rows(len(packed), 3 * packed.itemsize * packed.shape[1:].numel())
    packed, query = make.like(packed, patches), make.like(query, patches)
    return make.like(split(packed, query)[0]), packed, query, packed.shape[-1] ** -0.5


def _examples(device: torch.device, dtype: torch.dtype) -> Sequence[Sequence[Any]]:
    packed = torch.zeros(3, 22, 3, 2, 64, device=device, dtype=dtype)
    return [(packed, None, 0.125), (packed[:, :, 1:], packed[:, :1, 0], 0.125)]


OP = Op(
    _OP,
    "Tensor packed, Tensor? query, float scale",
    lambda packed, query, _: packed.new_empty(split(packed, query)[0].shape),
    gradients=2,
    backends={
        "cuda": Backend(cuda.declines, cuda.forward, cuda.backward),
        "triton": lazy_backend("chvit_kernels.scale_attention.triton_backend", _triton_declines),
        "torch": Backend(accepts_all, torch_backend.forward, torch_backend.backward),
    },
    shape_class=_shape_class,
    sample=_sample,
    examples=_examples,
)
