"""Every way to attend within packed sequences. Each makes, for given lengths, a function qkv [T, 3, H, d] -> [T, H, d].

A peer gets its favourite layout for free where it has one: `prepare` turns packed qkv into it, outside the timing.
"""

import importlib
import importlib.metadata
import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from lib.compiling import surely_compiled
from lib.harness import DEVICE, ON_GPU
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence

from chvit_kernels import varlen_attention
from chvit_kernels.axial_attention import axial_attention
from chvit_kernels.axial_attention.reference import sees

_MAX_SCORES = 2**31 if ON_GPU else 2**26


def _same(x: Tensor) -> Tensor:
    return x


class Peer(NamedTuple):
    run: Callable[[Tensor], Tensor]
    prepare: Callable[[Tensor], Tensor] = _same
    packed: Callable[[Tensor], Tensor] = _same  # Its output as [T, H, d], for the check.


class NotApplicable(Exception):
    """This peer is not one for these lengths."""


def _edges(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def _chvit(backend: str, lengths: list[int]) -> Peer:
    host = _edges(lengths)
    on_device = host.to(DEVICE)
    return Peer(lambda qkv: varlen_attention(qkv, on_device, max(lengths), backend=backend, cu_seqlens_host=host))


def _groups(lengths: list[int], attend: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Peer:
    """One dense call per run of equal lengths; the lengths come sorted, so each group is a view."""
    runs = [(length, len(list(members))) for length, members in itertools.groupby(lengths)]

    def run(qkv: Tensor) -> Tensor:
        parts = qkv.split([length * count for length, count in runs]) if len(runs) > 1 else [qkv]
        outputs = [
            attend(*(x.transpose(1, 2) for x in part.unflatten(0, (count, length)).unbind(2)))
            .transpose(1, 2)
            .flatten(0, 1)
            for part, (length, count) in zip(parts, runs, strict=True)
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    return Peer(run)


def _sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, mask)


def _grouped(backend: SDPBackend, lengths: list[int]) -> Peer:
    return _groups(lengths, partial(_sdpa, backend))


def _materialised(lengths: list[int]) -> Peer:
    if 6 * sum(length**2 for length in lengths) > _MAX_SCORES:
        raise MemoryError("its attention maps would be too large at the longer lengths")
    return _groups(lengths, lambda q, k, v: (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v)


def _padded(backend: SDPBackend, lengths: list[int]) -> Peer:
    if len(set(lengths)) == 1:
        raise NotApplicable
    real = torch.arange(max(lengths), device=DEVICE) < torch.tensor(lengths, device=DEVICE)[:, None]
    return Peer(
        lambda qkv: _sdpa(backend, *(x.transpose(1, 2) for x in qkv.unbind(2)), real[:, None, None]).transpose(1, 2),  # type: ignore
        lambda qkv: pad_sequence(list(qkv.split(lengths)), batch_first=True),
        lambda out: out[real],
    )


def _torch_varlen(lengths: list[int]) -> Peer:
    from torch.nn.attention.varlen import varlen_attn

    edges, longest = _edges(lengths).to(DEVICE), max(lengths)
    return Peer(lambda qkv: varlen_attn(*qkv.unbind(1), edges, edges, longest, longest))  # type: ignore


def _axial(backend: str, lengths: list[int], patches: int) -> Peer:
    host = _edges(lengths)
    edges, sizes = host.to(DEVICE), host.new_full((len(lengths),), patches)
    layout = edges, max(lengths), sizes.to(DEVICE)
    return Peer(lambda qkv: axial_attention(qkv, *layout, backend=backend, cu_seqlens_host=host, patches_host=sizes))


def _sdpa_under_the_mask(lengths: list[int], patches: int) -> Peer:
    if max(lengths) ** 2 > _MAX_SCORES // 8:
        raise MemoryError("its mask would be too large at the longer lengths")
    place = torch.arange(max(lengths), device=DEVICE)
    mask = sees(place[:, None], place, patches, 1)  # That of a shorter sequence is its corner.
    return _groups(lengths, lambda q, k, v: _sdpa(_MASKED, q, k, v, mask[: q.shape[2], : q.shape[2]]))


def flex_mask(lengths: list[int], patches: int | None = None) -> Callable[..., Tensor]:
    """FlexAttention's `mask_mod` for packed sequences, with the axial pattern if `patches` is given."""
    owner = torch.repeat_interleave(torch.tensor(lengths))
    owner, place = owner.to(DEVICE), (torch.arange(len(owner)) - _edges(lengths)[owner]).to(DEVICE)
    if patches is None:
        return lambda b, h, q, k: owner[q] == owner[k]
    return lambda b, h, q, k: (owner[q] == owner[k]) & sees(place[q], place[k], patches, 1)


def _flex(lengths: list[int], patches: int | None = None) -> Peer:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    if not ON_GPU:
        raise NotImplementedError("FlexAttention has no backward pass on a CPU")
    rows = sum(lengths)
    blocks = torch.compile(create_block_mask)(flex_mask(lengths, patches), None, None, rows, rows, DEVICE)
    attend = surely_compiled(flex_attention)
    return Peer(
        lambda qkv: attend(*(x.transpose(0, 1)[None] for x in qkv.unbind(1)), block_mask=blocks)[0].transpose(0, 1)
    )  # type: ignore


def _package(module: str, lengths: list[int]) -> Peer:
    """FlashAttention-3 or -4, through the package's own autograd. Their positional arguments differ."""
    attend, edges, longest = (
        importlib.import_module(module).flash_attn_varlen_func,
        _edges(lengths).to(DEVICE),
        max(lengths),
    )

    def run(qkv: Tensor) -> Tensor:
        out = attend(*qkv.unbind(1), cu_seqlens_q=edges, cu_seqlens_k=edges, max_seqlen_q=longest, max_seqlen_k=longest)
        return out[0] if isinstance(out, tuple) else out

    return Peer(run)


def _flash_attn(lengths: list[int]) -> Peer:
    from flash_attn import flash_attn_varlen_qkvpacked_func

    edges = _edges(lengths).to(DEVICE)
    return Peer(lambda qkv: flash_attn_varlen_qkvpacked_func(qkv, edges, max(lengths)))


def _flash_attn_4(lengths: list[int]) -> Peer:
    importlib.metadata.version("flash-attn-4")  # flash-attn 2 holds an early module of the same name.
    return _package("flash_attn.cute", lengths)


def varlen_kernel(run: Callable[[], object]) -> str:
    """The kernel that a call of torch's `varlen_attn` takes, which depends on the version, the GPU and the lengths."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run()
    operators = {event.key for event in profile.key_averages()}
    if "aten::_cudnn_attention_forward" in operators:
        return "cuDNN"
    if "aten::_flash_attention_forward" not in operators:
        return "an unknown kernel"
    replacement = torch.nn.attention.current_flash_attention_impl()
    return f"FlashAttention-{replacement.removeprefix('FA') if replacement else 2}"


TORCH_VARLEN = "torch varlen"
OURS = "chvit triton" if ON_GPU else "chvit torch"
# Flash attention takes no mask on a GPU; the memory-efficient kernel is what SDPA takes there instead.
_MASKED = SDPBackend.EFFICIENT_ATTENTION if ON_GPU else SDPBackend.FLASH_ATTENTION
PEERS: dict[str, Callable[[list[int]], Peer]] = {
    OURS: partial(_chvit, OURS.split()[1]),
    **({"chvit auto": partial(_chvit, "auto")} if ON_GPU else {}),
    "SDPA flash, grouped": partial(_grouped, SDPBackend.FLASH_ATTENTION),
    "SDPA cuDNN, grouped": partial(_grouped, SDPBackend.CUDNN_ATTENTION),
    "SDPA, padded": partial(_padded, _MASKED),
    "SDPA cuDNN, padded": partial(_padded, SDPBackend.CUDNN_ATTENTION),
    TORCH_VARLEN: _torch_varlen,
    # The one kernel, whatever `varlen_attn` would take.
    "torch FlashAttention-2": partial(_chvit, "varlen"),
    "FlexAttention": _flex,
    "FlashAttention-2": _flash_attn,
    "FlashAttention-3": partial(_package, "flash_attn_interface"),
    "FlashAttention-4": _flash_attn_4,
    "materialised": _materialised,
}
# These take the patches of a plane too, and attend in the axial pattern.
OURS_AXIAL = f"{OURS}, axial"
AXIAL_PEERS: dict[str, Callable[[list[int], int], Peer]] = {
    OURS_AXIAL: partial(_axial, OURS.split()[1]),
    "FlexAttention, axial mask": _flex,
    "SDPA, axial mask": _sdpa_under_the_mask,
}
