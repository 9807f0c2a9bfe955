"""Samples and scores the groups of a training step."""
