"""Objectives, the learner, and the loop that runs them."""
