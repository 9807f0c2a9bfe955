"""The types that sampling, rewards and training share: rollouts, groups and their settings."""
