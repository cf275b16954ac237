# The Hierarchical Transformer on a pretrained ResNet-18, on SVHN. See docs/reproducing.md.
model: hierarchical_transformer
model_args:
  backbone: resnet18
  pretrained: true
  embed_dim: 768
  depth: 12
  num_heads: 12
img_size: 32
channel_axis: first
channel_names: [red, green, blue]
flips: none
rotations: none
min_area: 0.7
intensity: 0.1
# The poster gives no schedule; this one is chvit's own.
epochs: 50
batch_size: 128
lr: 1.0e-4
