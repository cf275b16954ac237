# For `chvit pretrain`: DINO with ChannelViT-S/16 on ImageNet. See docs/reproducing.md.
model: channelvit_small
hcs: none
img_size: 224
fit: resize
patch_size: 16
rgb: true
cache: false  # decoded, the images would fill hundreds of gigabytes
flips: horizontal
rotations: none
epochs: 100
batch_size: 256
lr: 5.0e-4
min_lr: 1.0e-6
warmup_epochs: 10
weight_decay: 0.04
final_weight_decay: 0.4
drop_path: 0.1
clip_grad: 3.0
local_crops: 8
prototypes: 65536
freeze_epochs: 1
start_teacher_temperature: 0.04
teacher_temperature: 0.07
teacher_warmup_epochs: 30
teacher_momentum: 0.996
