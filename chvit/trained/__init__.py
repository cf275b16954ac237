"""A run's model: a backbone with its head, and the way in which it takes pixels. It reads no image and no table."""
