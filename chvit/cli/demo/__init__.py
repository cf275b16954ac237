"""`chvit demo`: the main finding of the ChannelViT paper, on a real scene, in minutes."""
