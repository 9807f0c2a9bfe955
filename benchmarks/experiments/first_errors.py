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

import rl4reason
from benchmarks.experiments.choice_model import Choice, fit, useful
from benchmarks.record import record
from rl4reason.consistency import suspects
from rl4reason.consistency.analysis import Reading
from rl4reason.consistency.steps import REFUTED, Solution
from rl4reason.evaluation.stored import as_paragraphs

_FOLDS, _REPEATS = 5, 4
_CANDIDATES = {
  "FLAW_WEIGHTS": (
    *("bias", "hedged", "odd_count", "ignored_givens", "ignored_numeral", "unused_result"),
    *("outvoted", "has_peers", "answer_agreement"),
  ),
  "PLACE_WEIGHTS": (
    *("sets_up", "hedged", "doubtful_arithmetic", "unfounded_number", "reuses_given"),
    *("returns_a_given", "untraced", "is_equation", "restates", "first_unsupported"),
    "first_unmatched",
  ),
}


class Case(NamedTuple):
  """A solution whose paragraphs are the data set's steps."""

  reading: Reading
  label: int  # The first wrong paragraph, or -1.
  question: int = 0  # Its place in the data set.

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
    _case(
      x["problem"], x["steps"], x["label"], peers.get(re.sub(r"\W", "", x["problem"]), ())
    )._replace(question=number)
    for number, x in enumerate(_rows(folder / "processbench_gsm8k_even.jsonl"))
  ]


def scores(labels: Sequence[int], predictions: Sequence[int]) -> dict[str, float]:
  """Returns ProcessBench's figures in percent. Its F1 is the harmonic mean of the other two."""
  is_right, is_flawed = np.equal(labels, predictions), np.greater_equal(labels, 0)
  flawed, clean = 100 * is_right[is_flawed].mean(), 100 * is_right[~is_flawed].mean()
  found = {"flawed": flawed, "clean": clean, "f1": 2 * flawed * clean / (flawed + clean)}
  return {name: round(float(x), 1) for name, x in found.items()}


def _choices(cases: Sequence[Case]) -> dict[str, list[Choice]]:
  """Returns what each model is fitted on: the cases that have no refuted step."""
  flaws, places = [], []
  for case in (x for x in cases if x.first_refuted() < 0):
    features, is_flawed = suspects.flaw_features(case.reading.signs), case.label >= 0
    flaws.append(Choice([features, {}], [is_flawed, not is_flawed], case.question))
    if any(is_first := [step.paragraph == case.label for step in case.reading.steps]):
      places.append(Choice(case.cues(), is_first, case.question))
  return {"FLAW_WEIGHTS": flaws, "PLACE_WEIGHTS": places}


def _fit(cases: Sequence[Case], *, selects: bool = False) -> dict[str, Any]:
  """Returns values for the weights in `suspects`.

  With `selects`, the features are chosen among all candidates. Otherwise they are the shipped ones.
  """
  fitted: dict[str, Any] = {}
  for model, choices in _choices(cases).items():
    names = useful(choices, _CANDIDATES[model]) if selects else list(getattr(suspects, model))
    fitted[model] = fit(choices, names)
  return fitted


def _cross_validate(sets: Mapping[str, Sequence[Case]]) -> dict[str, Any]:
  """Predicts each question with features and weights that were chosen without it.

  Returns:
    Each set's scores, and under "chosen" the share of the folds that chose each feature.
  """
  labels, predictions = (collections.defaultdict[str, list[int]](list) for _ in range(2))
  chosen = {model: dict.fromkeys(names, 0.0) for model, names in _CANDIDATES.items()}
  for repeat in range(_REPEATS):
    folds = np.random.default_rng(repeat).permutation(len(sets["alone"])) % _FOLDS
    for fold in range(_FOLDS):
      seen = [x for cases in sets.values() for x in cases if folds[x.question] != fold]
      fitted = _fit(seen, selects=True)
      for model, shares in chosen.items():
        for feature in fitted[model]:
          shares[feature] = round(shares[feature] + 1 / (_REPEATS * _FOLDS), 2)
      with mock.patch.multiple(suspects, **fitted):
        for name, cases in sets.items():
          held_out = [x for x in cases if folds[x.question] == fold]
          labels[name] += [x.label for x in held_out]
          predictions[name] += [x.prediction() for x in held_out]
  return {name: scores(labels[name], predictions[name]) for name in sets} | {"chosen": chosen}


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
    "weights_are_shipped": all(getattr(suspects, name) == x for name, x in fitted.items()),
  }
  record("first_errors", "make bench-consistency", figures)


if __name__ == "__main__":
  main()
