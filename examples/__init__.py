"""Short programs that use only the public API. docs/training-loops.md describes them."""
