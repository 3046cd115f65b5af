"""Running a model over an uploaded file."""
