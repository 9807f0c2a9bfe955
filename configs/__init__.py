"""The shipped experiments, installed as `rl4reason.configs`."""
