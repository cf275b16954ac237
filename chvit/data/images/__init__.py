"""What an image file holds."""
