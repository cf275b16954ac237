"""Every way to attend within packed sequences.

A peer gets its favourite layout for free: `prepare` turns packed qkv [T, 3, H, d] into it, outside the timing.
"""

import importlib
import importlib.metadata
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from lib.compiling import surely_compiled
from lib.harness import DEVICE, ON_GPU
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence

from chvit_kernels import cpu, varlen_attention
from chvit_kernels.axial_attention import axial_attention
from chvit_kernels.axial_attention.reference import sees
from chvit_kernels.backends import recording

_MAX_SCORES = 2**31 if ON_GPU else 2**28


class Batch(NamedTuple):
    """The `lengths` come longest first. `patches` is the size of a plane, for the axial pattern."""

    lengths: list[int]
    heads: int
    size: int
    dtype: torch.dtype
    patches: int

    def draw(self) -> Tensor:
        return torch.randn(sum(self.lengths), 3, self.heads, self.size, device=DEVICE, dtype=self.dtype)

    def groups(self, qkv: Tensor) -> list[Tensor]:
        """A view [B, L, 3, H, d] for each run of equal lengths."""
        runs = [(len(list(members)), length) for length, members in itertools.groupby(self.lengths)]
        return [part.unflatten(0, run) for part, run in zip(qkv.split([b * n for b, n in runs]), runs, strict=True)]

    def edges(self) -> Tensor:
        return torch.tensor([0, *itertools.accumulate(self.lengths)], dtype=torch.int32)


class Peer(NamedTuple):
    """`run(*prepare(qkv))` gives its outputs, and `packed(*outputs)` those as [T, H, d]."""

    run: Callable[..., Sequence[Tensor]]
    prepare: Callable[[Tensor], Sequence[Tensor]] = lambda qkv: [qkv]
    packed: Callable[..., Tensor] = lambda out: out


def _apart(qkv: Tensor) -> list[Tensor]:
    return [x.contiguous() for x in qkv.unbind(1)]


def _chvit(backend: str, batch: Batch) -> Peer:
    host, longest = batch.edges(), batch.lengths[0]
    edges = host.to(DEVICE)
    return Peer(lambda qkv: [varlen_attention(qkv, edges, longest, backend=backend, cu_seqlens_host=host)])


def _axial(batch: Batch) -> Peer:
    host = batch.edges()
    sizes = host.new_full((len(batch.lengths),), batch.patches)
    layout = host.to(DEVICE), batch.lengths[0], sizes.to(DEVICE)
    return Peer(lambda qkv: [axial_attention(qkv, *layout, cu_seqlens_host=host, patches_host=sizes)])


def _groups(attend: Callable[[Tensor, Tensor, Tensor], Tensor], batch: Batch) -> Peer:
    """One call for each run of equal lengths, on its own dense q, k and v [B, H, L, d]."""
    return Peer(
        lambda *inputs: [attend(*inputs[at : at + 3]) for at in range(0, len(inputs), 3)],
        lambda qkv: [x.contiguous() for part in batch.groups(qkv) for x in part.permute(2, 0, 3, 1, 4)],
        lambda *outputs: torch.cat([out.transpose(1, 2).flatten(0, 1) for out in outputs]),
    )


def _as_a_model_calls_it(batch: Batch) -> Peer:
    """SDPA on views of the packed qkv, whose gradient has to be packed again."""

    def run(*parts: Tensor) -> list[Tensor]:
        views = (part.unbind(2) for part in parts)
        return [
            F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)) for q, k, v in views
        ]

    return _groups(F.scaled_dot_product_attention, batch)._replace(run=run, prepare=batch.groups)


def _on(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v)


def _materialised(batch: Batch) -> Peer:
    if batch.heads * sum(length**2 for length in batch.lengths) > _MAX_SCORES:
        raise MemoryError("its attention maps would be too large")
    return _groups(lambda q, k, v: (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v, batch)


def _padded(batch: Batch) -> Peer:
    real = torch.arange(batch.lengths[0], device=DEVICE) < torch.tensor(batch.lengths, device=DEVICE)[:, None]
    return Peer(
        lambda q, k, v: [F.scaled_dot_product_attention(q, k, v, real[:, None, None])],
        lambda qkv: _apart(pad_sequence(list(qkv.split(batch.lengths)), batch_first=True).permute(0, 2, 3, 1, 4)),
        lambda out: out.transpose(1, 2)[real],
    )


def _under_the_mask(batch: Batch) -> Peer:
    if batch.lengths[0] ** 2 > _MAX_SCORES // 4:
        raise MemoryError("its mask would be too large")
    place = torch.arange(batch.lengths[0], device=DEVICE)
    mask = sees(place[:, None], place, batch.patches, 1)  # That of a shorter sequence is its corner.
    return _groups(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask[: q.shape[2], : q.shape[2]]), batch)


def flex_mask(lengths: list[int], patches: int | None = None) -> Callable[..., Tensor]:
    """FlexAttention's `mask_mod` for packed sequences, with the axial pattern if `patches` is given."""
    owner = torch.repeat_interleave(torch.tensor(lengths)).to(DEVICE)
    place = torch.cat([torch.arange(length) for length in lengths]).to(DEVICE)
    if patches is None:
        return lambda b, h, q, k: owner[q] == owner[k]
    return lambda b, h, q, k: (owner[q] == owner[k]) & sees(place[q], place[k], patches, 1)


def _flex(batch: Batch, axial: bool = False) -> Peer:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    if not ON_GPU:
        raise NotImplementedError("FlexAttention has no backward pass on a CPU")
    rows, mask = sum(batch.lengths), flex_mask(batch.lengths, batch.patches if axial else None)
    blocks = torch.compile(create_block_mask)(mask, None, None, rows, rows, DEVICE)
    attend = surely_compiled(flex_attention)
    return Peer(
        lambda q, k, v: [attend(q, k, v, block_mask=blocks)],
        lambda qkv: _apart(qkv.permute(1, 2, 0, 3)[None]),
        lambda out: out[0].transpose(0, 1),
    )


def _torch_varlen(batch: Batch) -> Peer:
    from torch.nn.attention.varlen import varlen_attn

    edges, longest = batch.edges().to(DEVICE), batch.lengths[0]
    return Peer(lambda q, k, v: [varlen_attn(q, k, v, edges, edges, longest, longest)], _apart)  # type: ignore


def _package(distribution: str, module: str, batch: Batch) -> Peer:
    """A FlashAttention, through its own autograd. Version 2 holds an early module with the name of version 4's."""
    importlib.metadata.version(distribution)
    attend = importlib.import_module(module).flash_attn_varlen_func
    edges, longest = batch.edges().to(DEVICE), batch.lengths[0]

    def run(*qkv: Tensor) -> list[Tensor]:
        out = attend(*qkv, cu_seqlens_q=edges, cu_seqlens_k=edges, max_seqlen_q=longest, max_seqlen_k=longest)
        return [out[0] if isinstance(out, tuple) else out]

    return Peer(run, _apart)


PEERS: dict[str, Callable[[Batch], Peer]] = {
    "chvit": partial(_chvit, "auto"),
    "chvit-triton": partial(_chvit, "triton"),
    "chvit-cpu": partial(_chvit, "cpu"),
    "sdpa": partial(_groups, F.scaled_dot_product_attention),
    "sdpa-packed": _as_a_model_calls_it,
    "sdpa-flash": partial(_groups, partial(_on, SDPBackend.FLASH_ATTENTION)),
    "sdpa-cudnn": partial(_groups, partial(_on, SDPBackend.CUDNN_ATTENTION)),
    "sdpa-padded": _padded,
    "varlen": _torch_varlen,
    "varlen-flash": partial(_chvit, "varlen"),  # PyTorch's FlashAttention-2, whatever `varlen_attn` would take
    "flex": _flex,
    "flash2": partial(_package, "flash-attn", "flash_attn"),
    "flash3": partial(_package, "flash-attn-3", "flash_attn_interface"),
    "flash4": partial(_package, "flash-attn-4", "flash_attn.cute"),
    "materialised": _materialised,
    "chvit-axial": _axial,
    "flex-axial": partial(_flex, axial=True),
    "sdpa-axial": _under_the_mask,
}


def default_peers() -> list[str]:
    if ON_GPU:
        return ["chvit-triton", "sdpa-flash", "sdpa-cudnn", "varlen", "varlen-flash", "flash2", "flash3", "flash4"]
    return ["chvit-cpu"] * (cpu.instruction_set() == "baseline") + ["sdpa", "sdpa-packed"]


def kernel_of(name: str, run: Callable[[], object]) -> str:
    """The kernel that a call of this peer takes, where its name does not say or a target speaks of it."""
    if name.startswith("chvit"):
        with recording() as ran:
            run()
        return "/".join(sorted(set().union(*ran.values())))
    if name == "varlen":
        return varlen_kernel(run)
    versions = {"varlen-flash": 2, "flash2": 2, "flash3": 3, "flash4": 4}
    return f"FlashAttention-{versions[name]}" if name in versions else ""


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
