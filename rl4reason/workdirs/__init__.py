"""What runs store: their folders, checkpoints and logs, and the digests of their inputs."""
