"""Benchmarks that disturb runs and feed the graders nonsense."""
