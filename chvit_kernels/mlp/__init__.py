from chvit_kernels.mlp.op import mlp, mlp_add_layer_norm

__all__ = ["mlp", "mlp_add_layer_norm"]
