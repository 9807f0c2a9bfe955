"""The decode engine: continuous batching over a paged KV cache."""
