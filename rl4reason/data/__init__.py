"""Examples, their files and their order."""
