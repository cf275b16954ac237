"""The models that the ChannelViT paper compares with: ViT, MultiViT and FAN."""
