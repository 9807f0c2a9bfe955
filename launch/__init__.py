"""Starts `rl4reason train` on other machines. Run them from your project's folder."""
