"""What `make run` trains: SmolLM2-135M-Instruct writes the expression for a word problem.

The settings are sized for 2 cores, and were chosen on expressions:dev.
"""

import rl4reason


def get_config() -> rl4reason.Config:
  config = rl4reason.Config(steps=32, checkpoint_every=16, prompts_per_step=16)
  config.model.path = "HuggingFaceTB/SmolLM2-135M-Instruct"
  config.data.train, config.data.eval = "expressions:train", "expressions:test"
  config.prompt.template = "# {question}\nanswer ="
  config.reward = rl4reason.ExpressionAnswer()
  config.sampling.max_new_tokens, config.sampling.stop = 14, ["\n", "="]
  config.sampling.temperature = 1.1
  # As in Dr. GRPO. Standardised advantages would weigh the partial credit for a lone number as much
  # as a right answer, and a run can settle for it.
  config.objective = rl4reason.Objective(advantage="centred", normalisation="token")
  config.optimizer.learning_rate, config.optimizer.b1 = 3e-5, 0.7
  config.optimizer.schedule, config.optimizer.decay_steps = "linear", 48
  config.micro_batch_tokens = 768  # Each larger size of pack would be compiled for a step or two.
  config.evaluation.every, config.evaluation.problems = 16, 128
  config.evaluation.lenient_baseline = True
  return config
