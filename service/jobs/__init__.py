"""Fine-tuning jobs, as the server and the workers both see them."""
