from chvit_kernels.linear.op import linear, linear_add_layer_norm

__all__ = ["linear", "linear_add_layer_norm"]
