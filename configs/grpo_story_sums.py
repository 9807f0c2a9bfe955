"""SmolLM2-135M-Instruct writes the expression for a story of three steps, and is seldom right.

The grader does the arithmetic. Set a guide to compare the methods.
"""

import rl4reason

# Without a solved story, the model seldom ends its expression, even after the longest hint.
_ONE_SHOT = """# Ben has 74 pens. Ben loses 21. Ivy gives Ben 16 more. Ben sells 35. \
How many pens does Ben have now?
answer = 74 - 21 + 16 - 35

# {question}
answer ="""


def get_config() -> rl4reason.Config:
  config = rl4reason.Config(steps=40, prompts_per_step=8, micro_batch_tokens=768)
  config.model.path = "HuggingFaceTB/SmolLM2-135M-Instruct"
  config.data.train, config.data.eval = "story_sums:train", "story_sums:test"
  config.prompt.template = _ONE_SHOT
  config.reward = rl4reason.ExpressionAnswer(numbers_weight=0.0)
  config.sampling.max_new_tokens, config.sampling.stop = 18, ["\n", "="]
  config.objective = rl4reason.Objective.named("dr_grpo")
  config.optimizer.learning_rate, config.optimizer.warmup_steps = 1e-5, 4
  return config
