"""Torch models, and the one loop that trains them. Needs the `train` extra."""
