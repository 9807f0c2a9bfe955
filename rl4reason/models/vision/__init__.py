"""Image encoders, which turn images into input embeddings for the decoder."""
