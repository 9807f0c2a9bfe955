"""VILASR: reasoning about space by drawing boxes and lines on images (arXiv:2506.09965)."""
