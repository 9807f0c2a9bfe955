"""Held-out metrics and pictures of a run."""
