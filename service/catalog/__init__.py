"""The versions that a server holds, kept in step with the repository."""
