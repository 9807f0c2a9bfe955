"""How often self-consistency finds the first wrong step, on BIG-Bench Mistake and ProcessBench.

The weights in `suspects` are fitted on these ProcessBench rows, so its figures are cross-validated.
"""

import argparse
import collections
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from scipy.optimize import minimize
from scipy.special import logsumexp

import rl4reason
from benchmarks.record import record
from rl4reason.consistency import suspects
from rl4reason.consistency.analysis import Reading
from rl4reason.consistency.steps import REFUTED, Solution
from rl4reason.evaluation.stored import as_paragraphs

_FOLDS, _REPEATS, _RIDGE = 5, 4, 2.0


class Case(NamedTuple):
  """A solution whose paragraphs are the data set's steps."""

  reading: Reading
  label: int  # The first wrong paragraph, or -1.

  @property
  def solution(self) -> Solution:
    return Solution(self.reading.steps)

  def cues(self) -> list[dict[str, float]]:
    has_peers = "answer_agreement" in self.reading.signs
    return suspects.cues_of(self.solution, self.reading.support if has_peers else None)

  def prediction(self) -> int:
    """Returns the first suspect paragraph under the current weights, or -1."""
    first = suspects.first_in_arithmetic(self.solution, self.reading.signs, self.cues())
    return -1 if first is None else self.reading.steps[first].paragraph

  def first_refuted(self) -> int:
    first = suspects.first_refuted(self.solution)
    return -1 if first is None else self.reading.steps[first].paragraph


def _rows(path: Path) -> list[dict[str, Any]]:
  return [json.loads(line) for line in path.read_text().splitlines()]


def _case(question: str, steps: Sequence[str], label: int, peers: Sequence[str] = ()) -> Case:
  found = rl4reason.Consistency("last-number").analyse(question, [as_paragraphs(steps), *peers])
  return Case(found.readings[0], label)


def big_bench_mistake(folder: Path) -> list[Case]:
  """Returns the arithmetic traces of BIG-Bench Mistake."""
  return [
    _case(row["input"], row["steps"], -1 if row["mistake_index"] is None else row["mistake_index"])
    for row in _rows(folder / "bbm_arithmetic_first100.jsonl")
  ]


def process_bench(folder: Path, *, with_peers: bool) -> list[Case]:
  """Returns ProcessBench's solutions, alone or beside OpenAI's four to the same question."""
  stored = _rows(folder / "gsm8k_example_model_solutions.jsonl") if with_peers else []
  peers = {
    re.sub(r"\W", "", row["question"]): [x["solution"] for x in row.values() if isinstance(x, dict)]
    for row in stored
  }
  return [
    _case(x["problem"], x["steps"], x["label"], peers.get(re.sub(r"\W", "", x["problem"]), ()))
    for x in _rows(folder / "processbench_gsm8k_even.jsonl")
  ]


def scores(labels: Sequence[int], predictions: Sequence[int]) -> dict[str, float]:
  """Returns ProcessBench's figures in percent. Its F1 is the harmonic mean of the other two."""
  is_right, is_flawed = np.equal(labels, predictions), np.greater_equal(labels, 0)
  flawed, clean = 100 * is_right[is_flawed].mean(), 100 * is_right[~is_flawed].mean()
  found = {"flawed": flawed, "clean": clean, "f1": 2 * flawed * clean / (flawed + clean)}
  return {name: round(float(x), 1) for name, x in found.items()}


def _matrix(rows: Sequence[Mapping[str, float]], names: Sequence[str]) -> np.ndarray:
  return np.array([[row.get(name, 0) for name in names] for row in rows], float)


def _fit(cases: Sequence[Case]) -> tuple[dict[str, float], dict[str, float]]:
  """Fits both models by ridge-penalised likelihood, on the cases that have no refuted step."""
  cases = [x for x in cases if x.first_refuted() < 0]
  flaw_names, place_names = list(suspects.FLAW_WEIGHTS), list(suspects.PLACE_WEIGHTS)
  signs = _matrix([suspects.flaw_features(x.reading.signs) for x in cases], flaw_names)
  is_flawed = np.array([x.label >= 0 for x in cases])

  def flaw_loss(weights: np.ndarray) -> float:
    logits = signs @ weights
    return np.sum(np.logaddexp(0, logits) - is_flawed * logits) + _RIDGE / 2 * weights @ weights

  placed = [x for x in cases if any(step.paragraph == x.label for step in x.reading.steps)]
  shape = len(placed), max(len(x.reading.steps) for x in placed)
  cues, is_step, is_target = np.zeros((*shape, len(place_names))), np.zeros(shape), np.zeros(shape)
  for n, case in enumerate(placed):
    count = len(case.reading.steps)
    cues[n, :count], is_step[n, :count] = _matrix(case.cues(), place_names), 1
    is_target[n, :count] = [step.paragraph == case.label for step in case.reading.steps]

  def place_loss(weights: np.ndarray) -> float:
    losses = logsumexp(cues @ weights, 1, is_step) - logsumexp(cues @ weights, 1, is_target)
    return losses.sum() + _RIDGE / 2 * weights @ weights

  flaw, place = (
    dict(zip(names, minimize(loss, np.zeros(len(names))).x.round(1).tolist(), strict=True))
    for loss, names in ((flaw_loss, flaw_names), (place_loss, place_names))
  )
  return flaw, place


def _cross_validate(sets: Mapping[str, Sequence[Case]]) -> dict[str, Any]:
  """Predicts each question with weights that were fitted without it, over several shuffles."""
  labels, predictions = (collections.defaultdict[str, list[int]](list) for _ in range(2))
  for repeat in range(_REPEATS):
    folds = np.random.default_rng(repeat).permutation(len(sets["alone"])) % _FOLDS
    for fold in range(_FOLDS):
      flaw, place = _fit(
        [x[n] for x in sets.values() for n in np.flatnonzero(folds != fold).tolist()]
      )
      with mock.patch.multiple(suspects, FLAW_WEIGHTS=flaw, PLACE_WEIGHTS=place):
        for name, cases in sets.items():
          held_out = [cases[n] for n in np.flatnonzero(folds == fold).tolist()]
          labels[name] += [x.label for x in held_out]
          predictions[name] += [x.prediction() for x in held_out]
  return {name: scores(labels[name], predictions[name]) for name in sets}


def _on_references(path: Path, question: str, solution: str, form: str) -> dict[str, int]:
  """Counts the flags on a data set's own worked solutions, which are nearly all right."""
  judge, counts = rl4reason.Consistency(form), collections.Counter[str]()
  for row in _rows(path):
    (reading,) = judge.analyse(row[question], [re.sub("<<.*?>>", "", row[solution])]).readings
    faults = {fault for step in reading.steps for fault in step.faults}
    counts["solutions"] += 1
    counts["refuted"] += not faults.isdisjoint(REFUTED)
    counts["suspect"] += reading.first_suspect is not None
  return dict(counts)


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--data", type=Path, default=Path("data"), help="has solutions/ and math/")
  parser.add_argument("--fit", action="store_true", help="print the weights, and record nothing")
  args = parser.parse_args()
  data = args.data
  sets = {
    "alone": process_bench(data / "solutions", with_peers=False),
    "with_peers": process_bench(data / "solutions", with_peers=True),
  }
  fitted = _fit([*sets["alone"], *sets["with_peers"]])
  if args.fit:
    print(fitted, _cross_validate(sets))
    return
  traces = big_bench_mistake(data / "solutions")
  figures = {
    "big_bench_mistake": {
      "flawed": sum(x.label >= 0 for x in traces),
      "first_mistake_found": sum(x.prediction() == x.label >= 0 for x in traces),
      "labelled_clean": sum(x.label < 0 for x in traces),
      "clean_rows_refuted": [n for n, x in enumerate(traces) if x.label < 0 <= x.first_refuted()],
    },
    "process_bench": {
      "cross_validated": _cross_validate(sets),
      "fitted": {
        name: scores([x.label for x in cases], [x.prediction() for x in cases])
        for name, cases in sets.items()
      },
      "clean_rows_refuted": sum(x.label < 0 <= x.first_refuted() for x in sets["alone"]),
    },
    "gsm8k_references": _on_references(
      data / "math/gsm8k/test.jsonl", "question", "answer", "####"
    ),
    "math500_references": _on_references(
      data / "math/math500/test.jsonl", "problem", "solution", "boxed"
    ),
    "weights_are_shipped": fitted == (suspects.FLAW_WEIGHTS, suspects.PLACE_WEIGHTS),
  }
  record("first_errors", "make bench-consistency", figures)


if __name__ == "__main__":
  main()
