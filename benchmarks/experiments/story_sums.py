"""GRPO, SFT and three guides on `grpo_story_sums`, for equal FLOPs."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

import rl4reason
from benchmarks import runs
from benchmarks.study import Job, Study

_FLOPS = 2.5e13
_METHODS: dict[str, dict[str, Any]] = {
  "r3": {"guide": "r3"},
  "grpo": {},
  "luffy": {"guide": "luffy", "objective": "luffy"},
  "bread": {"guide": "bread", "guide.placement": "answer", "guide.episodes": 4},
  "sft": {"method": "sft", "prompts_per_step": 16},
}


def _accuracy(model: rl4reason.Model, config: Any, split: str, temperature: float) -> float:
  """Returns the share of the split's problems that one response each gets right."""
  config.sampling.temperature = temperature
  examples = rl4reason.load_examples(f"story_sums:{split}")[: 128 if split == "dev" else None]
  groups = rl4reason.rollout(
    model, examples, n=1, key=jax.random.key(0), sampling=config.sampling, prompt=config.prompt
  )
  return float(np.mean([x.scores.right for x in rl4reason.score(config.reward, groups)]))


def _run(root: Path, job: Job) -> runs.Figures:
  changes = _METHODS.get(job.method, {}) | job.changes | {"seed": job.seed}
  config = runs.part_of("grpo_story_sums", [], changes)
  if job.method == "untrained":
    model = rl4reason.load_model(str(config.model.path))
    figures = {"sampled_accuracy": _accuracy(model, config, job.split, 1.0)}
  else:
    model, figures = runs.train_for_flops(config, _FLOPS)
  return {"accuracy": _accuracy(model, config, job.split, 0.0)} | figures


if __name__ == "__main__":
  rates = [{"optimizer.learning_rate": x} for x in (1e-5, 3e-5)]
  Study(
    "story_sums",
    "make bench-story-sums",
    _run,
    trials=dict.fromkeys(_METHODS, rates) | {"untrained": [{}]},
    seeds=dict.fromkeys(_METHODS, range(1, 4)) | {"untrained": [0]},
    score=lambda figures: figures["accuracy"],
  ).main()
