"""Encoder-decoder models: MASS pretraining, and fine-tuning to generate text."""
