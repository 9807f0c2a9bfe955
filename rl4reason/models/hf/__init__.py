"""Reads and writes the files of Hugging Face: configs, weights and adapters."""
