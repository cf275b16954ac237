# The phase of the cell cycle, with or without the DNA stain, in minutes on a CPU. See docs/results.md.
model: hcs_channelvit_tiny
model_args: {embed_dim: 64, depth: 3, num_heads: 4}
crop_size: 40
img_size: 40
patch_size: 10
rotations: any
epochs: 180
batch_size: 64
lr: 2.0e-3
embedding_std: 0.5
weight_std: 0.08
drop_path: 0.1
label_smoothing: 0.1
