"""Robo2VLM: questions about images, from what a robot recorded (arXiv:2505.15517)."""
