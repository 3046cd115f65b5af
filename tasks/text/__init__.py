"""Words, tokens, windows and spans: what the tasks do with text."""
