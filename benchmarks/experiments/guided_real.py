"""SmolLM2-135M-Instruct on grpo_stories: GRPO beside guided methods, under the same limits."""

import dataclasses
from pathlib import Path
from typing import Any

from absl import app, flags

import rl4reason
from benchmarks import runs
from benchmarks.record import record

_WORKDIR = flags.DEFINE_string("workdir", "runs/stories", "Keeps the runs, so that it can resume.")
_GUIDES: dict[str, dict[str, Any]] = {
  "r3": {"guide": "r3"},
  # This model's arithmetic seldom reaches the default threshold, even on a last step.
  "adaback": {"guide": "adaback", "guide.threshold": 0.25},
  "luffy": {"guide": "luffy"},
  "grpo": {},
  "bread": {"guide": "bread", "guide.placement": "answer"},
}
_LONG = 96  # Tokens, which leave the untrained model room to finish.


def _run(root: Path, method: str) -> runs.Figures:
  config = runs.part_of("grpo_stories", [], _GUIDES[method])
  results = rl4reason.train(config, root / method)
  return {x: results[x] for x in ("accuracy_before", "accuracy_after")} | runs.costs(root / method)


def _untrained(root: Path) -> dict[str, Any]:
  """How many samples are right at the training temperature, and with room to finish."""
  config: Any = rl4reason.load_config("grpo_stories")
  figures = {}
  for tokens, k in ((config.sampling.max_new_tokens, 4), (_LONG, 2)):
    sampling = dataclasses.replace(config.sampling, max_new_tokens=tokens)
    problems = [rl4reason.Dataset(config.data.train, limit=64)]
    asked = rl4reason.EvalConfig(config.model.path, problems, k=k, sampling=sampling)
    asked.reward, asked.prompt = config.reward, config.prompt
    found = rl4reason.evaluate(asked, root / f"untrained-{tokens}")
    figures[f"{tokens}_tokens"] = {x: found[x] for x in ("pass@1", "truncated", "n", "problems")}
  return figures


def main(_: list[str]) -> None:
  root = Path(_WORKDIR.value)
  table = runs.on_every_core(_run, [(root, method) for method in _GUIDES])
  runs.draw("guided_real", [root / method for method in _GUIDES])
  figures = {"seed": 0, "untrained": _untrained(root), **dict(zip(_GUIDES, table, strict=True))}
  record("guided_real", "make bench-guided-real", figures)


if __name__ == "__main__":
  app.run(main)
