"""Structured self-consistency on a live model, and its page."""
