"""Attention over packed sequences that share their prefixes, in memory linear in their length."""
