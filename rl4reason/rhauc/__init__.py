"""RH-AUC: what longer reasoning costs in perception (arXiv:2505.21523)."""
