"""Matrix products on a CPU through oneDNN. PyTorch's default library, MKL, leaves an AMD processor partly idle."""

import functools

import torch
from torch import Tensor

_WORTH_ITS_SETUP = 1 << 24  # multiplications; below this, a product takes well under a millisecond


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` for matrices of one dtype. It is the operator that PyTorch's compiler emits for oneDNN."""
    if x.numel() == 0 or weight.numel() == 0:
        return torch.nn.functional.linear(x, weight, bias)
    dense = weight if weight.T.is_contiguous() else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(
        x, dense, bias if bias is None else bias.contiguous(), "none", [], ""
    )


def declines(x: Tensor, *_: object) -> str | None:
    if not x.is_cpu:
        return f"the tensors are on {x.device}, and it runs on the CPU"
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return "oneDNN is missing from this PyTorch, or turned off"
    if x.dtype == torch.float32 or (x.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return None
    return f"it takes float32, and bfloat16 on a processor with AVX-512, not {x.dtype} here"


@functools.cache
def expected_to_win() -> bool:
    """Whether PyTorch multiplies with MKL on an AMD processor with AVX-512."""
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    return is_amd and torch.backends.mkl.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def pays(x: Tensor, weight: Tensor) -> bool:
    """Whether "auto" gives it this product."""
    return x.shape[0] * weight.numel() >= _WORTH_ITS_SETUP and expected_to_win() and not declines(x)


def fast_bfloat16() -> bool:
    """Whether this processor has instructions that multiply bfloat16."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
