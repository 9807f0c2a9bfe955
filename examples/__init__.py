"""Short programs that use only the public API. docs/guides/training-loops.md describes them."""
