"""SmolLM2-135M-Instruct writes the sum of eight amounts in a story, and is hardly ever right.

The grader does the arithmetic. Set a guide to compare the methods.
"""

import rl4reason

# Without a solved story, the model seldom ends its expression, even after the longest hint.
_ONE_SHOT = """# Ben has 74 pens. Ben finds 21 more. Ivy gives Ben 60 more. \
How many pens does Ben have now?
answer = 74 + 21 + 60

# {question}
answer ="""


def get_config() -> rl4reason.Config:
  config = rl4reason.Config(steps=40, prompts_per_step=8, micro_batch_tokens=768)
  config.model.path = "HuggingFaceTB/SmolLM2-135M-Instruct"
  config.data.train, config.data.eval = "story_sums:train", "story_sums:test"
  config.prompt.template = _ONE_SHOT
  config.reward = rl4reason.ExpressionAnswer(numbers_weight=0.0)
  config.sampling.max_new_tokens, config.sampling.stop = 34, ["\n", "="]
  config.objective = rl4reason.Objective.named("dr_grpo")
  config.optimizer.learning_rate = 1e-5
  config.optimizer.schedule, config.optimizer.decay_steps = "linear", config.steps
  return config
