"""What `maskwell worker` does."""
