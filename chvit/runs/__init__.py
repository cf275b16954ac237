"""A trained model with its way of reading pixels, and the folder of its run."""
