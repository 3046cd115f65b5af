"""The torch models that are trained."""
