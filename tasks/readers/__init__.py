"""Readers for files as users have them: tables, JSON lines, plain text, SQuAD and CoNLL."""
