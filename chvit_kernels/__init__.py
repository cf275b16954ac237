"""Fused ops on packed tokens. Importing this needs neither a GPU nor Triton."""

from chvit_kernels.attention import cls_attention, varlen_attention
from chvit_kernels.axial_attention import axial_attention
from chvit_kernels.backends import BackendError, use_backend
from chvit_kernels.layer_norm import add_layer_norm
from chvit_kernels.linear import linear, linear_add_layer_norm
from chvit_kernels.mlp import mlp, mlp_add_layer_norm
from chvit_kernels.patch_embed import patch_embed, plan_planes
from chvit_kernels.scale_attention import first_token_attention, scale_attention

__all__ = [
    "BackendError",
    "add_layer_norm",
    "axial_attention",
    "cls_attention",
    "first_token_attention",
    "linear",
    "linear_add_layer_norm",
    "mlp",
    "mlp_add_layer_norm",
    "patch_embed",
    "plan_planes",
    "scale_attention",
    "use_backend",
    "varlen_attention",
]
