"""The backends of `varlen_attention` that run other people's kernels for packed sequences.

Each is a forward and a backward function on q, k and v [T, H, d], with the log-sum-exp as [H, T]. A forward pass goes
through its package's public function where that returns the log-sum-exp. No package has a public backward function,
and autograd is off inside a custom op, so those call what the package's own autograd calls.
"""

import functools
import importlib
import importlib.metadata
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from chvit_kernels.attention.dense import aten, half_declines, no_dropout_state
from chvit_kernels.attention.grouped import aligned
from chvit_kernels.attention.lengths import READS_LENGTHS, Lengths
from chvit_kernels.backends import Backend, warm_ups
from chvit_kernels.runtime import capability, capturing, fresh, triton_declines

_FLASH_2, _FLASH_3, _FLASH_4 = "flash_attn.flash_attn_interface", "flash_attn_interface", "flash_attn.cute.interface"
_TORCH_VARLEN = "torch.nn.attention.varlen"
_module = importlib.import_module


class Call(NamedTuple):
    qkv: Tensor
    cu: Tensor
    max_seqlen: int
    scale: float

    @property
    def parts(self) -> Sequence[Tensor]:
        return self.qkv.unbind(1)

    @property
    def edges(self) -> tuple[Tensor, Tensor, int, int]:
        """The sequences of the queries and of the keys, in the order that most kernels take them."""
        return self.cu, self.cu, self.max_seqlen, self.max_seqlen

    @property
    def keywords(self) -> dict[str, Any]:
        names = "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k", "softmax_scale"
        return dict(zip(names, (*self.edges, self.scale), strict=True))


def _backend(
    unfit: Callable[[Tensor, Lengths], str | None],
    run: Callable[[Call], Sequence[Tensor]],
    differentiate: Callable[[Call, Tensor, Tensor, Tensor], Tensor],
) -> Backend:
    """These kernels trust their lengths and leave padding rows unwritten, so check the one and clear the other."""

    def declines(qkv: Tensor, lengths: Lengths, scale: float) -> str | None:
        if reason := half_declines(qkv) or unfit(qkv, lengths):
            return reason
        if not 0 < lengths.count <= 65535 or len(qkv) == 0:
            return f"there are {lengths.count} sequences in {len(qkv)} rows, and it takes 1 to 65,535, not all empty"
        return READS_LENGTHS if lengths.host is None and capturing() else None

    def forward(qkv: Tensor, lengths: Lengths, scale: float) -> tuple[Tensor, Tensor]:
        out, lse, *_ = run(_call(qkv, lengths, scale))
        return _cleared(out.contiguous(), lengths), lse.contiguous()

    def backward(d_out: Tensor, out: Tensor, lse: Tensor, qkv: Tensor, lengths: Lengths, scale: float) -> Tensor:
        return _cleared(differentiate(_call(qkv, lengths, scale), aligned(d_out.contiguous()), out, lse), lengths)

    return Backend(declines, forward, backward)


def _call(qkv: Tensor, lengths: Lengths, scale: float) -> Call:
    _ = lengths.edges  # Reading them checks them.
    cu = lengths.cu.clone() if lengths.cu.data_ptr() % 16 else lengths.cu
    return Call(aligned(qkv.detach()), cu, max(lengths.max_seqlen, 1), scale)


def _cleared(x: Tensor, lengths: Lengths) -> Tensor:
    if not (capturing() or warm_ups):  # A warm-up loads the kernel that its capture will launch.
        x[lengths.edges[-1] :] = 0
    elif triton_declines(x.device, x.dtype) is None:  # In a graph, the padding differs from one replay to the next.
        _module("chvit_kernels.attention.triton_backend").clear_padding(x, lengths.cu)
    else:
        x.flatten(1).masked_fill_(torch.arange(len(x), device=x.device)[:, None] >= lengths.cu[-1], 0)
    return x


@functools.cache
def _missing(package: str, module: str) -> str | None:
    try:
        importlib.metadata.version(package)  # Modules alone would mislead: flash-attn 2 holds an early `cute` too.
        _module(module)
    except importlib.metadata.PackageNotFoundError:
        return f"{package} is not installed"
    except Exception as failure:  # A build for another torch fails in many ways.
        return f"{package} does not import: {failure}"
    return None


def _other_gpu(qkv: Tensor, *majors: int) -> str | None:
    major, minor = capability(qkv.device)
    needed = " or ".join(f"sm_{each}0" for each in majors)
    return None if major in majors else f"the GPU is sm_{major}{minor}, and it needs {needed}"


def _aten_forward(call: Call) -> Sequence[Tensor]:
    # Not `varlen_attn`, which would take cuDNN on some GPUs.
    return aten._flash_attention_forward(*call.parts, *call.edges, 0.0, False, False, scale=call.scale)


def _aten_backward(call: Call, d_out: Tensor, out: Tensor, lse: Tensor) -> Tensor:
    state = no_dropout_state(out, torch.uint64, 2), no_dropout_state(out, torch.uint64)
    grads = aten._flash_attention_backward(
        d_out, *call.parts, out, lse, *call.edges, 0.0, False, *state, scale=call.scale
    )
    return torch.stack(grads, 1)


def _cudnn_unfit(qkv: Tensor, lengths: Lengths) -> str | None:
    """The conditions under which PyTorch's `varlen_attn` takes cuDNN, and the limits of that kernel."""
    takes_cudnn = getattr(_module(_TORCH_VARLEN), "_should_use_cudnn", None)
    if takes_cudnn is None or not takes_cudnn(qkv.device.index):
        return "this PyTorch has no ragged cuDNN for this GPU; torch 2.14 with cuDNN 9.18 has it for sm_90 and sm_100"
    if lengths.max_seqlen <= 128:
        return f"max_seqlen is {lengths.max_seqlen}, and it takes more than 128"
    if len(qkv) * max(qkv.stride(0), qkv.shape[1:].numel()) >= 2**31:
        return "qkv spans 2^31 elements or more, and its offsets have 32 bits"
    if torch.are_deterministic_algorithms_enabled():
        return "its backward pass is not deterministic"
    return None


def _cudnn_forward(call: Call) -> Sequence[Tensor]:
    varlen = _module(_TORCH_VARLEN)
    return varlen.varlen_attn(*call.parts, *call.edges, return_aux=varlen.AuxRequest(lse=True), scale=call.scale)


def _cudnn_backward(call: Call, d_out: Tensor, out: Tensor, lse: Tensor) -> Tensor:
    state = no_dropout_state(out, torch.uint64, 2)
    grads = aten._cudnn_attention_backward(
        d_out, *call.parts, out, lse, state, state, None, *call.edges, 0.0, False, scale=call.scale
    )
    return torch.stack(grads, 1)


def _cudnn_plans(qkv: Tensor, lengths: Lengths, scale: float) -> set[Hashable]:
    """PyTorch keys cuDNN's plans by the shape of q, so even a new token total needs one."""
    return {(qkv.shape, qkv.dtype, lengths.count, lengths.max_seqlen)}


def _flash2_forward(call: Call) -> Sequence[Tensor]:
    # The public function returns the log-sum-exp only under a flag that it documents as being for tests.
    return _module(_FLASH_2)._flash_attn_varlen_forward(*call.parts, *call.edges, 0.0, call.scale, False)


def _flash2_backward(call: Call, d_out: Tensor, out: Tensor, lse: Tensor) -> Tensor:
    d_qkv = fresh(call.qkv.shape, out)
    _module(_FLASH_2)._flash_attn_varlen_backward(
        d_out, *call.parts, out, lse, *d_qkv.unbind(1), *call.edges, 0.0, call.scale, False,
        window_size_left=-1, window_size_right=-1, softcap=0.0, alibi_slopes=None,
        deterministic=torch.are_deterministic_algorithms_enabled(),
    )  # fmt: skip
    return d_qkv


def _flash3_forward(call: Call) -> Sequence[Tensor]:
    return _module(_FLASH_3).flash_attn_varlen_func(*call.parts, **call.keywords, return_attn_probs=True)


def _flash3_backward(call: Call, d_out: Tensor, out: Tensor, lse: Tensor) -> Tensor:
    return _into_one_tensor(
        functools.partial(_module(_FLASH_3)._flash_attn_backward, d_out, *call.parts, out, lse), call
    )


def _flash4_forward(call: Call) -> Sequence[Tensor]:
    return _module(_FLASH_4).flash_attn_varlen_func(*call.parts, **call.keywords, return_lse=True)


def _flash4_backward(call: Call, d_out: Tensor, out: Tensor, lse: Tensor) -> Tensor:
    return _into_one_tensor(functools.partial(_module(_FLASH_4)._flash_attn_bwd, *call.parts, out, d_out, lse), call)


def _into_one_tensor(differentiate: Callable[..., Any], call: Call) -> Tensor:
    d_qkv = fresh(call.qkv.shape, call.qkv)
    dq, dk, dv = d_qkv.unbind(1)
    differentiate(**call.keywords, dq=dq, dk=dk, dv=dv, deterministic=torch.are_deterministic_algorithms_enabled())
    return d_qkv


VARLEN = _backend(lambda *_: None, _aten_forward, _aten_backward)
CUDNN_VARLEN = _backend(_cudnn_unfit, _cudnn_forward, _cudnn_backward)._replace(plans=_cudnn_plans)
FLASH = _backend(lambda *_: _missing("flash-attn", _FLASH_2), _flash2_forward, _flash2_backward)
FLASH3 = _backend(
    lambda qkv, _: _other_gpu(qkv, 9) or _missing("flash-attn-3", _FLASH_3), _flash3_forward, _flash3_backward
)
FLASH4 = _backend(
    lambda qkv, _: _other_gpu(qkv, 9, 10) or _missing("flash-attn-4", _FLASH_4), _flash4_forward, _flash4_backward
)
