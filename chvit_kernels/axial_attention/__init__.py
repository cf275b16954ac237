from chvit_kernels.axial_attention.op import axial_attention

__all__ = ["axial_attention"]
