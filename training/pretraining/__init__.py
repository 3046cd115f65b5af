"""Pretraining: the corpus, its samples and masks, and each method's model."""
