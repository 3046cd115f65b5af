"""Maskwell from Python."""
