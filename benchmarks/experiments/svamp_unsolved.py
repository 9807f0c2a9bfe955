"""RL after the SFT of `svamp_programs`, on the training problems that it does not always solve.

The tuning problems choose among three recipes, and the chosen run is evaluated on all the others.
"""

from pathlib import Path

import filelock
import jax

import rl4reason
from benchmarks import runs
from benchmarks.experiments import svamp_setup as svamp
from benchmarks.study import Changes, Figures, Job, Study
from rl4reason.runtime import settings
from rl4reason.runtime.files import read_json, write_json

_STEPS = 40
_RECIPES: list[Changes] = [
  {"objective.kl": 0.01, "optimizer.learning_rate": 3e-6},  # ReFT's.
  {"objective": "maxrl"},
  {"guide": "bread", "guide.placement": "answer"},
]


def _unsolved(data: Path, root: Path) -> list[rl4reason.Example]:
  """Trains the SFT stage, and returns the problems with a wrong sample among two."""
  config, stored = svamp.recipe(data), root / "unsolved.json"
  examples = list(map(config.data.transform, rl4reason.load_examples(config.data.train)))
  if not stored.exists():
    config.stages, config.data.eval = config.stages[:1], None
    runs.results_of(config, root / "sft")
    config.sampling.temperature = 1.2
    groups = rl4reason.rollout(
      rl4reason.load_model(root / "sft"), examples, n=2, key=jax.random.key(0),
      sampling=config.sampling, prompt=config.prompt,
    )  # fmt: skip
    scored = rl4reason.score(config.reward, groups)
    write_json(stored, {"indices": [i for i, x in enumerate(scored) if not x.scores.right.all()]})
  return [examples[index] for index in read_json(stored)["indices"]]


def _run(data: Path, root: Path, job: Job) -> Figures:
  with filelock.FileLock(root / "sft.lock"):
    examples = _unsolved(data, root)
  weights, figures = root / "sft", Figures(problems=len(examples))
  if job.method == "rl":
    config = svamp.recipe(data)
    changes = config.stages[1].changes | {"optimizer.decay_steps": _STEPS, "prompts_per_step": 8}
    config.stages, config.steps, config.checkpoint_every = (), _STEPS, _STEPS
    config.seed, config.model.path = job.seed, weights
    config.data.train, config.data.eval, config.data.transform = examples, None, None
    settings.override(config, changes | job.changes)
    runs.results_of(config, weights := job._replace(split="dev").workdir(root))
    figures |= runs.costs(weights)
  if job.split == "dev":
    return figures | {"tuning": svamp.tuning_score(data, weights)}
  right = svamp.greedy_verdicts(data, weights)
  figures |= {"untouched": right[:, svamp.UNTOUCHED].mean(), "all": right.mean()}
  if job.method == "rl":
    pair = (x[:, svamp.UNTOUCHED] for x in (right, svamp.greedy_verdicts(data, root / "sft")))
    figures |= dict(zip(("gain", "gain_low", "gain_high"), svamp.difference(*pair), strict=True))
  return figures


if __name__ == "__main__":
  Study(
    "svamp_unsolved",
    "make bench-svamp-unsolved",
    _run,
    trials={"sft": [{}], "rl": _RECIPES},
    seeds={"sft": [0], "rl": [0]},
    score=lambda figures: figures["tuning"],
    reads_data=True,
  ).main()
