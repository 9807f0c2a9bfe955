"""Image encoders, which put their tokens in front of the shared decoder."""
