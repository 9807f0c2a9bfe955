"""Compares runs: the results table, its files, the figure and the HTML page."""
