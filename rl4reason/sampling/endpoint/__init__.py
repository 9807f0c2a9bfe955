"""An OpenAI-compatible HTTP endpoint over the sampler, for `serve` and for agents."""
