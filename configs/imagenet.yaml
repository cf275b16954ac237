# ChannelViT-S/16 with channel sampling on ImageNet. See docs/reproducing.md.
model: hcs_channelvit_small
hcs: batch
img_size: 224
fit: resize
patch_size: 16
rgb: true
cache: false  # decoded, the images would fill hundreds of gigabytes
flips: horizontal
rotations: none
min_area: 0.08
intensity: 0.1
embedding_std: 0.02
weight_std: 0.02
epochs: 100
batch_size: 256
lr: 5.0e-4
min_lr: 1.0e-6
warmup_epochs: 10
weight_decay: 0.04
final_weight_decay: 0.4
drop_path: 0.1
