"""A comparison of methods whose record grows with every finished run, and which resumes from it.

Every method tries the same number of settings on development data. Its best setting then runs with
fresh seeds on the test data.
"""

import argparse
import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import runs
from benchmarks.record import RESULTS, record

Figures = dict[str, Any]  # Numbers, or lists of them.
Changes = dict[str, Any]  # Dotted config keys, with values that JSON can hold.
TUNING_SEED = 0


class Job(NamedTuple):
  """One run of a study. `split` is "dev" for a tuning run, and "test" for a reported one."""

  method: str
  changes: Changes
  seed: int
  split: str

  def workdir(self, root: Path) -> Path:
    """Returns the run's folder, which is named for its method, settings and seed."""
    settings = ",".join(f"{key}={x}" for key, x in self.changes.items())
    return root / self.split / self.method / settings / f"seed-{self.seed}"


@dataclasses.dataclass(frozen=True)
class Study:
  """A comparison, and the function that does one of its runs.

  Attributes:
    name: that of its record, and of its folder in runs/.
    command: what a user types to repeat it.
    run: takes the study's folder and a job, and returns that run's figures.
    trials: for each method, the settings that it tries.
    seeds: for each method, those of its reported runs.
    score: rates a tuning run's figures. The first trial with the highest score is chosen.
    reads_data: whether the command takes `--data`, a folder that `run` then gets first.
  """

  name: str
  command: str
  run: Callable[..., Figures]
  trials: Mapping[str, Sequence[Changes]]
  seeds: Mapping[str, Sequence[int]]
  score: Callable[[Figures], Any]
  reads_data: bool = False

  def main(self) -> None:
    """Does the runs that the record lacks. Delete the record to do them all again."""
    parser = argparse.ArgumentParser(description=self.command)
    parser.add_argument("methods", nargs="*", default=list(self.trials))
    parser.add_argument("--workdir", type=Path, default=Path("runs", self.name))
    parser.add_argument("--tune-only", action="store_true", help="leaves the test data untouched")
    if self.reads_data:
      parser.add_argument("--data", type=Path, required=True)
    args = parser.parse_args()
    folders = (args.data, args.workdir) if self.reads_data else (args.workdir,)
    args.workdir.mkdir(parents=True, exist_ok=True)
    tuning = [Job(m, x, TUNING_SEED, "dev") for m in args.methods for x in self.trials[m]]
    scores = list(map(self.score, self._do(tuning, folders)))
    ranked = sorted(zip(scores, tuning, strict=True), key=lambda pair: pair[0], reverse=True)
    best = {m: next(job.changes for _, job in ranked if job.method == m) for m in args.methods}
    reported = [Job(m, best[m], seed, "test") for m in args.methods for seed in self.seeds[m]]
    if not args.tune_only:
      self._do(sorted(reported, key=lambda job: job.seed), folders)

  def _do(self, jobs: Sequence[Job], folders: Sequence[Path]) -> list[Figures]:
    def figures_of(job: Job) -> Any:
      return next((x["figures"] for x in self._rows() if job._asdict().items() <= x.items()), None)

    missing = [job for job in jobs if figures_of(job) is None]
    for index, figures in runs.as_finished(self.run, [(*folders, job) for job in missing]):
      rounded = {name: _rounded(x) for name, x in figures.items()}
      print(row := missing[index]._asdict() | {"figures": rounded}, flush=True)
      record(self.name, self.command, {"runs": [*self._rows(), row]}, show=False)
    return list(map(figures_of, jobs))

  def _rows(self) -> list[dict[str, Any]]:
    """Reads the record again, since another process may be running other methods."""
    file = RESULTS / f"{self.name}.json"
    return json.loads(file.read_text())["runs"] if file.exists() else []


def _rounded(figure: Any) -> Any:
  """Returns a number, or each number of a curve, with four significant digits."""
  return list(map(_rounded, figure)) if isinstance(figure, list) else float(f"{figure:.4g}")
