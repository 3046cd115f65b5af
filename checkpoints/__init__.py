"""Hugging Face checkpoint folders: their files, configs, tokenizers and weight names."""
