"""The commands that each belong to one paper."""
