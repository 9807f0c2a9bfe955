"""Drive-R1: planning a path from camera images (arXiv:2506.18234)."""
