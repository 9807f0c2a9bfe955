"""Attention for training, over packed sequences, and for decoding, over KV caches."""
