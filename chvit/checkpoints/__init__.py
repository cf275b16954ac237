"""Reading models from files: those of chvit, of the official code and of Hugging Face."""
