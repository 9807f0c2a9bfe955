"""Experiments of any kind: their config files, the loop that each needs, and sweeps."""
