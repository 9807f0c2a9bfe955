"""On-policy distillation: the student lowers its reverse KL from a teacher on its own samples."""

import functools

import jax
import numpy as np
import optax

import rl4reason
from rl4reason import Example, Group, Model

MODELS = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M"
# The student is a base model with no chat template, so the teacher's is written out.
CHAT = "<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
sample = functools.partial(
  rl4reason.rollout, n=4, prompt=rl4reason.PromptConfig(CHAT), sampling=rl4reason.SamplingConfig(16)
)


def log_ratios(teacher: Model, groups: list[Group]) -> list[list[np.ndarray]]:
  """Returns log teacher - log student for every sampled token. Its mean is minus the KL."""
  taught = rl4reason.logprobs(teacher, groups)
  return [
    [theirs - row.logprobs[row.sampled] for theirs, row in zip(rows, group.rollouts, strict=True)]
    for rows, group in zip(taught, groups, strict=True)
  ]


def held_out_kl(teacher: Model, student: Model, examples: list[Example]) -> tuple[float, float]:
  """Returns the KL for each token, and its standard error over the prompts."""
  groups = sample(student, examples, key=jax.random.key(0))
  by_prompt = [-np.concatenate(rows).mean() for rows in log_ratios(teacher, groups)]
  return float(np.mean(by_prompt)), float(np.std(by_prompt) / len(by_prompt) ** 0.5)


def main(
  paths: tuple[str, str] = MODELS, task: str = "word_problems", steps: int = 12, rate: float = 4e-5
) -> dict[int, tuple[float, float]]:
  teacher, student = map(rl4reason.load_model, paths)
  stream = rl4reason.ExampleStream(rl4reason.load_examples(f"{task}:train"))
  held_out = rl4reason.load_examples(f"{task}:test")[:32]
  optimizer = optax.adam(optax.linear_schedule(rate, 0, steps))
  learner = rl4reason.make_learner(student, rl4reason.Objective(normalisation="token"), optimizer)
  state, kl = learner.init(student), {0: held_out_kl(teacher, student, held_out)}
  for step in range(1, steps + 1):
    groups = sample(learner.model(state), stream.take(8), key=jax.random.key(step))
    batch = learner.make_batch(groups, advantages=log_ratios(teacher, groups))
    state, metrics = learner.train_step(state, batch)
    print(f"step {step}: KL on its own batch {metrics['loss']:.3f}", flush=True)
    if step in (steps // 2, steps):
      kl[step] = held_out_kl(teacher, learner.model(state), held_out)
  return kl


if __name__ == "__main__":
  print("Held-out KL and its standard error, by step:", main())
