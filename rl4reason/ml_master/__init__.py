"""ML-Master: a tree search that writes and improves ML programs (arXiv:2506.16499)."""
