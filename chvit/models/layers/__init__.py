"""The parts that the models share: the call forms, the packed layout, position tables and the Transformer."""
