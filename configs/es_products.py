"""Low-rank ES on multiplication, from a small model that SFT has left partly trained."""

import rl4reason
from rl4reason.tasks.products import ALPHABET

# At this loss, about three answers in ten are right.
_WARM_UP = {"method": "sft", "optimizer.learning_rate": 3e-3, "until_loss": 0.65}


def get_config() -> rl4reason.Config:
  config = rl4reason.Config(steps=9000, checkpoint_every=1000, prompts_per_step=64)
  config.stages = [
    rl4reason.Stage("warm_up", _WARM_UP),
    rl4reason.Stage("es", {"method": "es"}),
  ]
  config.model.scratch.heads, config.model.scratch.rope_theta = 4, 100.0
  config.model.scratch.alphabet = ALPHABET
  config.data.train = "products:train"
  config.data.eval = "products:test"  # The settings were chosen on products:dev.
  config.prompt.template = "{question}\n"
  config.reward = rl4reason.CorrectAnswer("last-number")
  config.sampling.max_new_tokens, config.sampling.max_rows = 5, 512
  config.micro_batch_tokens = 768
  config.es.population, config.es.teams = 512, 64
  config.es.noise_rank, config.es.mirrored = 1, True
  config.es.sigma, config.es.alpha = 0.008, 0.016
  config.evaluation.every = 500
  return config
