"""MATWM (arXiv:2506.18537): a team that learns inside a transformer model of its world."""
