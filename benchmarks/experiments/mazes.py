"""VILASR's three stages on unseen maze layouts, beside a model that only writes the coordinates."""

from pathlib import Path

from absl import app, flags

from benchmarks import runs
from benchmarks.record import record
from benchmarks.tuning import Arm, compare
from configs.vilasr_mazes import get_config
from rl4reason.runtime.files import read_json
from rl4reason.workdirs.jsonl import read_rows

_WORKDIR = flags.DEFINE_string("workdir", "runs/mazes", "Keeps the runs, so that it can resume.")
_SEEDS = (1, 2, 3)
_FIRST_RATES, _LATER_RATES = (5e-4, 1e-3, 2e-3), (2e-5, 5e-5)


def arms() -> dict[str, Arm]:
  """Returns the cold start and the two later stages, with drawing and without."""
  found: dict[str, Arm] = {}
  for name, draws in (("drawing", True), ("words", False)):
    first, later = get_config(draws=draws), get_config(draws=draws)
    first.stages, later.stages = first.stages[:1], later.stages[1:]
    found |= {name: Arm(first, _FIRST_RATES), f"{name}_later": Arm(later, _LATER_RATES, name)}
  return found


def _figures(workdir: Path) -> runs.Figures:
  results, rows = read_json(workdir / "results.json"), read_rows(workdir / "metrics.jsonl")
  figures = {name: x["accuracy"] for name, x in results.get("stages", {}).items()}
  sums = {name: sum(x[name] for x in rows) for name in ("seconds", "trained_tokens")}
  return figures | {"accuracy": results["accuracy_after"], "steps": len(rows)} | sums


def main(_: list[str]) -> None:
  found = compare(arms(), Path(_WORKDIR.value), _SEEDS, _figures, lambda x: x["accuracy"])
  record("mazes_3", "make bench-mazes", found)


if __name__ == "__main__":
  app.run(main)
