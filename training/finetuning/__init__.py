"""Fine-tuning: its data, loss, search and report."""
