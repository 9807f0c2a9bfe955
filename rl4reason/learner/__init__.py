"""Turns scored groups into updates: batches, objectives, losses and the optimiser."""
