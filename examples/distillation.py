"""On-policy distillation: the student lowers its reverse KL from a teacher on its own samples."""

import jax
import numpy as np

import rl4reason

TEACHER, STUDENT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLING = rl4reason.SamplingConfig(max_new_tokens=32)


def log_ratios(teacher: rl4reason.Model, groups: list[rl4reason.Group]) -> list[list[np.ndarray]]:
  """Returns log teacher - log student for every sampled token. Its mean is minus the KL."""
  taught = rl4reason.logprobs(teacher, groups)
  return [
    [theirs - row.logprobs[row.sampled] for theirs, row in zip(rows, group.rollouts, strict=True)]
    for rows, group in zip(taught, groups, strict=True)
  ]


def main(
  teacher_path: str = TEACHER,
  student_path: str = STUDENT,
  task: str = "word_problems",
  steps: int = 30,
  learning_rate: float = 3e-5,
) -> dict[int, float]:
  """Returns the KL for each token on held-out prompts, by the step at which it was measured."""
  teacher, student = rl4reason.load_model(teacher_path), rl4reason.load_model(student_path)
  stream = rl4reason.ExampleStream(rl4reason.load_examples(f"{task}:train"))
  held_out = rl4reason.load_examples(f"{task}:test")[:64]
  optimizer = rl4reason.make_optimizer(rl4reason.OptimizerConfig(learning_rate))
  learner = rl4reason.make_learner(student, rl4reason.Objective(normalisation="token"), optimizer)
  state, kl = learner.init(student), {}

  for step in range(steps + 1):
    student, key = learner.model(state), jax.random.fold_in(jax.random.key(0), step)
    if step % 10 == 0 or step == steps:
      groups = rl4reason.rollout(student, held_out, n=1, key=jax.random.key(1), sampling=SAMPLING)
      kl[step] = -float(np.concatenate([row for (row,) in log_ratios(teacher, groups)]).mean())
      print(f"step {step}: held-out KL {kl[step]:.4f}", flush=True)
    if step < steps:
      groups = rl4reason.rollout(student, stream.take(8), n=4, key=key, sampling=SAMPLING)
      batch = learner.make_batch(groups, advantages=log_ratios(teacher, groups))
      state, _ = learner.train_step(state, batch)
  return kl


if __name__ == "__main__":
  main()
