"""The verifier's agreement with labels, and its speed beside math-verify's."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from absl import app, flags

from benchmarks.record import ROOT, record
from rl4reason import CorrectAnswer, Example, Response, load_examples
from rl4reason.data.files import read_rows
from rl4reason.rewards.extraction import extract_answer

_DATA = flags.DEFINE_string("data", None, "Holds math/, solutions/ and verifier/.", required=True)
_TIME = flags.DEFINE_string("time", None, "Time one grader, in this process, and print it.")
_ROUNDS = 3

Grader = Callable[[str, str], Any]


def _ours(answer_format: str = "boxed") -> Grader:
  return lambda text, gold: CorrectAnswer(answer_format)(Example("", gold), Response(text))


def _theirs() -> Grader:
  from math_verify import parse, verify

  return lambda text, gold: verify(parse(rf"\boxed{{{gold}}}"), parse(text))


def _math500(data: Path, shift: int) -> list[tuple[str, str]]:
  rows = load_examples(data / "math/math500/test.jsonl")
  return [(row.solution or "", rows[(i + shift) % len(rows)].answer) for i, row in enumerate(rows)]


def _timed(grader: Grader, cases: list[tuple[str, str]]) -> tuple[list[Any], list[float]]:
  grades, seconds = [], []
  for case in cases:
    started = time.perf_counter()
    grades.append(grader(*case))
    seconds.append(time.perf_counter() - started)
  return grades, seconds


def _time_alone(who: str, shift: int) -> float:
  """In a new process, since both graders remember what they have seen."""
  command = [sys.executable, "-m", "benchmarks.experiments.grading", f"--data={_DATA.value}"]
  return float(subprocess.check_output([*command, f"--time={who},{shift}"], cwd=ROOT))


def main(_: list[str]) -> None:
  data = Path(_DATA.value)
  if _TIME.value:
    who, shift = _TIME.value.split(",")
    grader = _ours() if who == "rl4reason" else _theirs()
    grader(r"\boxed{x}", "y")  # Neither one's start-up is counted.
    print(sum(_timed(grader, _math500(data, int(shift)))[1]))
    return

  cases = [row for _, row in read_rows(data / "verifier/cases.jsonl")]
  _ours()(r"\boxed{x}", "y")
  grades, seconds = _timed(_ours(), [(case["response"], case["answer"]) for case in cases])
  agreed = sum(bool(grade) == case["correct"] for grade, case in zip(grades, cases, strict=True))
  # math-verify does not claim to pick the last box, so it is given only that.
  boxes = [extract_answer(case["response"], "boxed") for case in cases]
  theirs = sum(
    bool(box and _theirs()(rf"\boxed{{{box}}}", case["answer"])) == case["correct"]
    for box, case in zip(boxes, cases, strict=True)
  )
  labels = [
    bool(_ours("A:")(x["solution"], extract_answer(row["ground_truth"], "A:") or ""))
    == x["is_correct"]
    for _, row in read_rows(data / "solutions/gsm8k_example_model_solutions.jsonl")
    for x in row.values()
    if isinstance(x, dict)
  ]
  figures: dict[str, Any] = {
    "stress_cases": {"agreed": agreed, "of": len(cases), "longest_seconds": round(max(seconds), 2)},
    "stress_cases_math_verify": theirs,
    "gsm8k_labels": {"agreed": sum(labels), "of": len(labels)},
  }
  for name, offset in (("math500_own_answer", 0), ("math500_next_answer", 1)):
    rounds = [
      [_time_alone(who, offset) for who in ("rl4reason", "math-verify")] for _ in range(_ROUNDS)
    ]
    figures[name] = {
      "graded_right": sum(map(bool, _timed(_ours(), _math500(data, offset))[0])),
      "seconds_ours_and_math_verify": [[round(x, 3) for x in pair] for pair in rounds],
      "median_speedup": round(statistics.median(slow / fast for fast, slow in rounds), 1),
    }
  record("grading", "make bench-grading", figures)


if __name__ == "__main__":
  app.run(main)
