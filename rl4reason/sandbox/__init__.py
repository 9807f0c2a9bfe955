"""Runs programs that a model wrote, without the network or the user's files."""
