"""The layers of a block, as one chain: a layer with GELU, a linear layer, then the residual add and LayerNorm.

`linear`, `mlp`, `add_layer_norm` and their fused forms are each a stretch of it.
"""
