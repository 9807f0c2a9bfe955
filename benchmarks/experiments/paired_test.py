"""How often the report's test finds a difference in simulated runs, with and without a true one."""

import numpy as np
from scipy import stats

from benchmarks.record import record
from rl4reason.evaluation.estimators import paired_difference

_TRIALS, _PROBLEMS = 4000, 150
# In logits: how much a run varies with its seed, and a method with the problem.
_NOISE = {"responses": (0, 0), "seeds": (0.5, 0), "problems": (0, 1), "both": (0.3, 1)}


def simulated(
  rng: np.random.Generator,
  seeds: int,
  noise: tuple[float, float],
  gain: float = 0.0,
  problems: int = _PROBLEMS,
) -> tuple[np.ndarray, np.ndarray]:
  """Returns two methods' verdicts [seeds, problems]. The first is better by `gain` logits."""
  difficulty = rng.normal(0, 1.5, problems)

  def verdicts(shift: float) -> np.ndarray:
    logits = difficulty + shift + rng.normal(0, noise[0], (seeds, 1))
    logits += rng.normal(0, noise[1], problems)
    return 1.0 * (rng.random(logits.shape) < 1 / (1 + np.exp(-logits)))

  return verdicts(gain), verdicts(0.0)


def _rates(seeds: int, noise: tuple[float, float], gain: float = 0.0) -> dict[str, float]:
  rng = np.random.default_rng(0)
  runs = [simulated(rng, seeds, noise, gain) for _ in range(_TRIALS)]
  ours, theirs = np.swapaxes(runs, 0, 1)
  p_values = {
    "ours": [paired_difference([a], [b], pairs_seeds=True).p_value for a, b in runs],
    "seeds_alone": stats.ttest_rel(ours.mean(2), theirs.mean(2), axis=1).pvalue,
    "problems_alone": stats.ttest_rel(ours.mean(1), theirs.mean(1), axis=1).pvalue,
  }
  rates = {name: np.mean(np.array(x, float) < 0.05) for name, x in p_values.items()}
  rates["mean_difference"] = ours.mean() - theirs.mean()
  return {name: round(float(rate), 4) for name, rate in rates.items()}


def main() -> None:
  figures = {
    f"{seeds} seeds": {name: _rates(seeds, noise) for name, noise in _NOISE.items()}
    | {"planted": _rates(seeds, _NOISE["both"], gain=1.0)}
    for seeds in (2, 3, 5)
  }
  setup = {"seed": 0, "trials": _TRIALS, "problems": _PROBLEMS}
  record("paired_test", "make bench-paired-test", setup | figures)


if __name__ == "__main__":
  main()
