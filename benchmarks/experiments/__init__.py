"""Experiments that measure what the methods learn, and how well the graders grade."""
