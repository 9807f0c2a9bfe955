"""Prompts, rollouts and the sampler."""
