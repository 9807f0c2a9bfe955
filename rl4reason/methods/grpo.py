"""GRPO (arXiv:2402.03300), and every method that differs from it only in objective or guide.

The advantage and the loss are the config's `objective`; `learner/objectives.py` has their formulas.
"""

from rl4reason.learner.learner import Metrics
from rl4reason.learner.state import TrainState
from rl4reason.methods.step import Method, StepContext


def grpo_step(run: StepContext, state: TrainState) -> tuple[TrainState, Metrics]:
  """Takes one iteration of the paper's Algorithm 1."""
  scored = run.collect(state)  # G responses to each question, with their rewards.
  batch = run.learner.make_batch(scored)  # Each response's advantage within its group.
  return run.update(state, batch)  # Gradient steps on the clipped surrogate.


GRPO = Method(grpo_step)
