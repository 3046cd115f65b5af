"""Text to tokens, logits to answers, and answers to scores: one module per task."""
