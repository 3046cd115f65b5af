"""Making a trained model faster with no labels: prune, refit, and distil from the original."""
