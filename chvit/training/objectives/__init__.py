"""The losses that the run loop can train on."""
