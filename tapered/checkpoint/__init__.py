"""Reading checkpoints safely, and writing them whole."""
