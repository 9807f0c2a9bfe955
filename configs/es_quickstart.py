"""Low-rank ES on the quick start's model and problems, with 8 members on each prompt."""

import re

import rl4reason

_CALCULATION = re.compile(r"\d [-+*/x] \d+ =")


def right_with_working(
  example: rl4reason.Example, response: rl4reason.Response
) -> dict[str, float]:
  """Right answers alone are too rare at first to tell the members apart."""
  right = rl4reason.CorrectAnswer("last-number")(example, response)
  return {"correct": right, "calculation": 0.5 * bool(_CALCULATION.search(response.text))}


def get_config() -> rl4reason.Config:
  config = rl4reason.load_config("grpo_word_problems")
  config.method, config.reward, config.sampling.temperature = "es", right_with_working, 0.0
  config.steps, config.max_generated_tokens, config.checkpoint_every = 100, 160_000, 4
  config.es.population = config.sampling.max_rows = 128
  config.es.teams = config.prompts_per_step = 16
  config.es.noise_rank, config.es.mirrored = 1, True
  config.es.sigma, config.es.alpha = 0.008, 0.016
  config.evaluation.lenient_baseline = False
  return config
