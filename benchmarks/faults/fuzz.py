"""Feeds the verifier seeded nonsense, and counts crashes and the longest time taken."""

import collections
import random
import re
import time
from collections.abc import Sequence

from absl import app, flags

from benchmarks.record import ROOT, record
from rl4reason import CorrectAnswer, Countdown, Example, Response, TagFormat


def spliced(rng: random.Random, texts: Sequence[str]) -> str:
  """One of `texts`, with a few stretches replaced by stretches of others, sometimes repeated."""

  def cut(text: str) -> tuple[int, int]:
    return (start := rng.randint(0, len(text))), start + rng.randint(0, 8)

  text = rng.choice(texts)
  for _ in range(rng.randint(1, 3)):
    other, (start, end) = rng.choice(texts), cut(text)
    text = (
      text[:start] + other[slice(*cut(other))] * rng.choice([1] * 30 + [3, 40, 1200]) + text[end:]
    )
  return text


def main(_: list[str]) -> None:
  lines = (ROOT / "tests/rewards/pairs.txt").read_text(encoding="utf-8").splitlines()
  texts = [x for line in lines if line[0] != "#" for x in re.split(" == | != ", line)]
  rng, cases = random.Random(flags.FLAGS.seed), flags.FLAGS.cases
  statuses: collections.Counter[str] = collections.Counter()
  longest = 0.0
  CorrectAnswer()(Example("", "x"), Response(r"\boxed{y}"))  # Starts a worker.
  for _case in range(cases):
    answer, gold = spliced(rng, texts), rng.choice([rng.choice(texts), spliced(rng, texts)])
    example = Example("", gold, extra={"numbers": [1, 2]})
    response = Response(rf"<answer>{answer}</answer> \boxed{{{answer}}}")
    Countdown()(example, response), TagFormat()(example, response)
    started = time.perf_counter()
    status = CorrectAnswer()(example, response).status
    longest = max(longest, time.perf_counter() - started)
    statuses[status] += 1
    if status in ("crashed", "timeout"):
      print(status, repr(answer[:150]), repr(gold[:150]))
  figures = {"cases": cases, "statuses": statuses, "longest_seconds": round(longest, 2)}
  record(
    "fuzz", f"python -m benchmarks.faults.fuzz --seed={flags.FLAGS.seed} --cases={cases}", figures
  )


if __name__ == "__main__":
  flags.DEFINE_integer("seed", 1, "Seeds the nonsense.")
  flags.DEFINE_integer("cases", 10_000, "How many to try.")
  app.run(main)
