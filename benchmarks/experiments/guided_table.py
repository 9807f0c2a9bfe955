"""Every method on grpo_chains, from the same warm-up and under the same limits."""

from pathlib import Path
from typing import Any

from absl import app, flags

import rl4reason
from benchmarks import runs
from benchmarks.record import record

_WORKDIR = flags.DEFINE_string("workdir", "runs/table", "Keeps the runs, so that it can resume.")
_SEEDS = (0, 1, 2)
_SFT = {"method": "sft"}
_METHODS: dict[str, dict[str, Any]] = {
  "bread": {"guide": "bread", "guide.placement": "answer"},
  "r3": {"guide": "r3"},
  "r3_staged": {"guide": "r3", "guide.order": "staged", "guide.steps_per_start": 40},
  "grpo": {},
  "luffy": {"guide": "luffy", "objective": "luffy"},
  "luffy_with_kl": {"guide": "luffy"},
  "adaback": {"guide": "adaback"},
  "sft_then_grpo": {"stages": [rl4reason.Stage("sft", _SFT, 100), rl4reason.Stage("rl", {}, 100)]},
  "sft": _SFT,
}
# The baseline under other settings, with the first seed.
_OTHER_GRPO: dict[str, dict[str, Any]] = {
  "grpo_without_kl": {"objective.kl": 0.0},
  "grpo_faster": {"optimizer.learning_rate": 1e-3},
}


def _warm_up(root: Path, seed: int) -> None:
  config = runs.part_of("grpo_chains", ["warm_up"], {"seed": seed, "data.eval": None})
  rl4reason.train(config, root / f"warm_up/seed-{seed}")


def _run(root: Path, method: str, seed: int) -> runs.Figures:
  start = {"seed": seed, "model.path": root / f"warm_up/seed-{seed}"}
  config = runs.part_of("grpo_chains", ["rl"], (_METHODS | _OTHER_GRPO)[method] | start)
  rl4reason.train(config, workdir := root / f"{method}/seed-{seed}")
  return _pass_at_k(config, workdir, root / f"evaluations/{method}-{seed}") | runs.costs(workdir)


def _pass_at_k(config: Any, model: Path, workdir: Path) -> runs.Figures:
  """At the temperature of training."""
  asked = rl4reason.EvalConfig(
    model, [config.data.eval], k=16, reward=config.reward, sampling=config.sampling
  )
  found = rl4reason.evaluate(asked, workdir)
  return {name: found[name] for name in ("pass@1", "pass@16")}


def main(_: list[str]) -> None:
  root = Path(_WORKDIR.value)
  runs.on_every_core(_warm_up, [(root, seed) for seed in _SEEDS])
  jobs = [(root, method, seed) for seed in _SEEDS for method in _METHODS]
  jobs += [(root, method, _SEEDS[0]) for method in _OTHER_GRPO]
  table = runs.over_seeds([method for _, method, _ in jobs], runs.on_every_core(_run, jobs))
  runs.draw("guided_table", [root / method for method in _METHODS])
  record("guided_table", "make bench-guided", {"seeds": _SEEDS, **table})


if __name__ == "__main__":
  app.run(main)
