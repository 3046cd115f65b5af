"""What runs a version's graph in this process."""
