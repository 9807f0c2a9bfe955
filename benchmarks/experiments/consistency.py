"""Self-consistency on stored solutions: fitted on every third question, tested on the rest."""

import collections
import dataclasses
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from absl import app, flags
from sklearn.metrics import roc_auc_score

import rl4reason
from benchmarks.record import record
from rl4reason.consistency import live, suspects
from rl4reason.consistency.analysis import Analysis, AnswerRule, Consistency
from rl4reason.consistency.steps import REFUTED
from rl4reason.evaluation.stored import read_generations

_DATA = flags.DEFINE_string("data", "data", "The folder that holds solutions/ and math/.")
_WORKDIR = flags.DEFINE_string("workdir", "runs/fractions", "Keeps the sampled solutions.")
_TUNING = flags.DEFINE_bool("tuning", False, "Print the figures of the tuning questions instead.")
_RULES: tuple[AnswerRule, ...] = ("majority", "structure", "checked")
_SHUFFLES, _RIDGE = 200, 1.0
_SAMPLED_MODEL, _FRACTION_QUESTIONS = "HuggingFaceTB/SmolLM2-360M-Instruct", 150
_TWO_EXAMPLES = """Q: A jug holds 2.5 liters. Mia pours out 0.7 liters. How much is left?
2.5 - 0.7 = 1.8
A: 1.8

Q: Tom buys 3 pens at 0.5 dollars each, and a pad for 2.25 dollars. What does he pay?
3 * 0.5 = 1.5
1.5 + 2.25 = 3.75
A: 3.75

Q: {question}
"""


class Question(NamedTuple):
  text: str
  solutions: list[str]
  right: list[bool]
  answers: list[str | None] | None = None  # As the data set's authors extracted them.

  def analysed(self, rule: AnswerRule = "checked") -> Analysis:
    return Consistency("A:", rule).analyse(self.text, self.solutions, self.answers)


def gsm8k(folder: Path, *, marks: bool = True) -> list[Question]:
  """Each question's solutions are shuffled, and nothing says which system wrote one."""
  questions, rng = [], np.random.default_rng(0)
  for line in (folder / "gsm8k_example_model_solutions.jsonl").read_text().splitlines():
    row = json.loads(line)
    found = rng.permutation(np.array([x for x in row.values() if isinstance(x, dict)]))
    texts = [x["solution"] if marks else re.sub("<<.*?>>", "", x["solution"]) for x in found]
    questions.append(Question(row["question"], texts, [x["is_correct"] for x in found]))
  return questions


def dates(folder: Path) -> list[Question]:
  return [
    Question(row["question"], row["model_outputs"], row["per_sample_correct"], answers)
    for row in json.loads((folder / "date_np.json").read_text())
    for answers in [[None if x == "No answer!" else x for x in row["pred_answers"]]]
  ]


def fractions(data: Path, workdir: Path) -> list[Question]:
  """Returns a small model's solutions to the MAWPS and ASDiv problems whose answers are not whole.

  They are sampled once, and then read from `workdir`.
  """
  examples = rl4reason.load_examples(data / "math/mawps_asdiv_a/train.jsonl")
  chosen = [x for x in examples if not float(x.answer).is_integer()][:_FRACTION_QUESTIONS]
  reward = rl4reason.CorrectAnswer("A:", tolerance=1e-3)
  config = rl4reason.EvalConfig(_SAMPLED_MODEL, [chosen], k=4, reward=reward)
  config.prompt.template = _TWO_EXAMPLES
  config.sampling.max_new_tokens, config.sampling.stop = 64, ["\n\n"]
  rl4reason.evaluate(config, workdir)
  return [
    Question(
      row.example.question,
      [response.text for response in row.responses],
      [bool(reward(row.example, response)) for response in row.responses],
    )
    for row in read_generations(workdir)
  ]


def credit(found: Analysis, right: Sequence[bool]) -> float:
  """What a random choice among the leading answers earns on average."""
  verdicts = {x.kind: ok for x, ok in zip(found.readings, right, strict=True)}
  return float(np.mean([verdicts[kind] for kind in found.leaders] or 0))


def _paired(differences: Any) -> list[float]:
  """The mean and its 95% interval, in points."""
  mean, half = np.mean(differences), 1.96 * np.std(differences, ddof=1) / len(differences) ** 0.5
  return [round(100 * float(x), 2) for x in (mean, mean - half, mean + half)]


def _fit(questions: Sequence[Question]) -> dict[str, float]:
  """Ridge logistic regression, by Newton's method."""
  pairs = [
    x for q in questions for x in zip(q.analysed().readings, q.right, strict=True) if x[0].answer
  ]
  x = np.array(
    [[({"bias": 1} | r.signs).get(name, 0) for name in suspects.WEIGHTS] for r, _ in pairs],
    float,
  )
  y, weights = np.array([ok for _, ok in pairs]), np.zeros(x.shape[1])
  for _ in range(20):
    p = 1 / (1 + np.exp(-x @ weights))
    curvature = x.T * (p * (1 - p)) @ x + _RIDGE * np.eye(len(weights))
    weights -= np.linalg.solve(curvature, x.T @ (p - y) + _RIDGE * weights)
  return dict(zip(suspects.WEIGHTS, weights.round(1).tolist(), strict=True))


def _voting(questions: Sequence[Question]) -> dict[str, Any]:
  right, figures, credits = [x for q in questions for x in q.right], {}, {}
  for rule in _RULES:
    found = [q.analysed(rule) for q in questions]
    credits[rule] = np.array([credit(x, q.right) for x, q in zip(found, questions, strict=True)])
    figures[rule] = {
      "accuracy": round(100 * credits[rule].mean(), 2),
      "over_majority": _paired(credits[rule] - credits["majority"]),
      "auroc": round(roc_auc_score(right, [r.confidence for x in found for r in x.readings]), 4),
    }
  domains = collections.Counter(x.domain for x in found)
  without = {
    name: _paired(_credits_without(name, found, questions) - credits["majority"])
    for name in suspects.WEIGHTS
    if name not in ("bias", "answer_agreement")
  }
  return {
    "questions": len(questions),
    "domains": domains,
    **{str(rule): x for rule, x in figures.items()},
    "checked_over_majority_without": without,
  }


def _credits_without(name: str, found: Sequence[Analysis], questions: Sequence[Question]) -> Any:
  """Returns each question's credit under `checked`, with one feature's weight set to 0."""
  credits = []
  with mock.patch.dict(suspects.WEIGHTS, {name: 0.0}):
    for analysis, question in zip(found, questions, strict=True):
      votes = collections.defaultdict[Any, float](float)
      for reading in analysis.readings:
        if reading.kind is not None:
          votes[reading.kind] += suspects.checked_vote(reading.signs, len(analysis.readings))
      credits.append(credit(dataclasses.replace(analysis, votes=votes), question.right))
  return np.array(credits)


def _flawed_chains(folder: Path, questions: Sequence[Question]) -> dict[str, Any]:
  """The labels are from the set's own annotators. A chain's peers are its question's solutions."""
  peers = {"".join(q.text.split()): q for q in questions}
  counts: dict[str, Any] = collections.defaultdict(collections.Counter)
  for row in json.loads((folder / "gsm8k_100.json").read_text()):
    q = peers["".join(row["question"].split())]
    answers = [str(row["final_answer"]), *(x.answer for x in q.analysed().readings)]
    chain = Consistency().analyse(q.text, [row["answer"], *q.solutions], answers).readings[0]
    faults = {fault for step in chain.steps for fault in step.faults}
    flagged = {
      "chains": True,
      "a_refuted_step": not faults.isdisjoint(REFUTED),
      "a_step_with_any_fault": bool(faults),
      "any_suspect_step": chain.first_suspect is not None,
      "confidence_below_half": chain.confidence < 0.5,
    }
    kind = (
      "valid" if row["flag"] else f"flawed_with_{'right' if row['correct'] else 'wrong'}_answer"
    )
    counts[kind].update({name: int(x) for name, x in flagged.items()})
  return counts


def _adaptive(questions: Sequence[Question]) -> dict[str, Any]:
  """Each rule ends in a majority vote, so that only the stopping differs."""
  rng, shape = np.random.default_rng(0), (len(live.RULES), len(questions), _SHUFFLES)
  used, credits = np.zeros(shape), np.zeros(shape)
  for n, q in enumerate(questions):
    kinds = [x.kind for x in q.analysed().readings]
    verdicts, most = dict(zip(kinds, q.right, strict=True)), len(kinds)
    for shuffle in range(_SHUFFLES):
      order = [kinds[i] for i in rng.permutation(most)]
      for r, (name, stops) in enumerate(live.RULES.items()):
        drawn = order[: next((k for k in range(1, most) if stops(order[:k], most)), most)]
        votes = collections.Counter(x for x in drawn[live.voters(name, drawn)] if x is not None)
        leaders = [verdicts[x] for x in votes if votes[x] == max(votes.values())]
        used[r, n, shuffle], credits[r, n, shuffle] = (
          len(drawn),
          sum(leaders) / max(1, len(leaders)),
        )
  return {
    name: {
      "samples": round(used[r].mean(), 2),
      "accuracy": round(100 * credits[r].mean(), 2),
      "over_all_samples": _paired((credits[r] - credits[-1]).mean(1)),
    }
    for r, name in enumerate(live.RULES)
  }


def main(_: list[str]) -> None:
  folder = Path(_DATA.value) / "solutions"
  sets = {"gsm8k": gsm8k(folder), "gsm8k_without_marks": gsm8k(folder, marks=False)}
  fitted = _fit([q for questions in sets.values() for q in questions[::3]])
  shipped, sets["dates"] = dict(suspects.WEIGHTS), dates(folder)
  chosen = {
    name: [q for n, q in enumerate(x) if (n % 3 == 0) == _TUNING.value] for name, x in sets.items()
  }
  if _TUNING.value:
    suspects.WEIGHTS.update(fitted)
  else:
    chosen["fractions"] = fractions(Path(_DATA.value), Path(_WORKDIR.value))
  figures = {name: _voting(questions) for name, questions in chosen.items()}
  figures |= {"adaptive_on_dates": _adaptive(chosen["dates"]), "fitted_weights": fitted}
  if _TUNING.value:
    print(json.dumps(figures))
    return
  figures["flawed_chains"] = _flawed_chains(folder, sets["gsm8k"])
  record(
    "consistency", "make bench-consistency", figures | {"weights_are_shipped": fitted == shipped}
  )


if __name__ == "__main__":
  app.run(main)
