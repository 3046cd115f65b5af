"""The scores of the tasks."""
