"""Reads and writes the configs and the weights of Hugging Face."""
