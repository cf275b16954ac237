# The Hierarchical U-Net on MoNuSeg's nuclei. See docs/reproducing.md.
model: hierarchical_unet
img_size: 224
rgb: true
binary_masks: true
min_area: 0.7
intensity: 0.1
# The poster gives no schedule; this one is chvit's own.
epochs: 100
batch_size: 8
lr: 3.0e-4
