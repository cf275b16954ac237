"""Other people's ViTs on chvit's ops."""

from chvit.accelerating.patching import accelerate

__all__ = ["accelerate"]
