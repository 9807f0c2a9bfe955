"""The kinds of layer that a decoder is built from, besides attention."""
