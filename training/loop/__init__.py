"""The one training loop, and what lets it stop and resume."""
