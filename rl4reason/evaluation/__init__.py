"""Held-out figures and pictures of a run."""
