"""SmolLM2-135M-Instruct on three-step word problems, where GRPO gets almost no reward.

Set a guide to compare the methods.
"""

import rl4reason

# Given a bare question, the model opens with prose and runs out of tokens. Hints cannot mend that:
# they stand where the opening would be, and have no loss.
_ONE_SHOT = """<|im_start|>user
Ben has 7 pens. Ben loses 2. Ben buys 6 more. Ben sells 3. How many pens does Ben have now?\
<|im_end|>
<|im_start|>assistant
7 - 2 = 5
5 + 6 = 11
11 - 3 = 8<|im_end|>
<|im_start|>user
{question}<|im_end|>
<|im_start|>assistant
"""


def get_config() -> rl4reason.Config:
  config = rl4reason.load_config("grpo_word_problems")
  config.steps, config.checkpoint_every = 40, 20
  config.max_generated_tokens = 40_960  # What 40 steps without hints can generate.
  config.data.train, config.data.eval = "stories:train", "stories:test"
  config.prompt.template, config.sampling.max_new_tokens = _ONE_SHOT, 32
  config.optimizer.learning_rate, config.optimizer.decay_steps = 3e-5, 50
  config.evaluation.lenient_baseline = False
  return config
