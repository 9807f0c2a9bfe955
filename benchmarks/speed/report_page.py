"""Times the report's page in Chromium, on a made-up run with 100,000 rollouts."""

import argparse
import contextlib
import gzip
import json
import random
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from playwright.sync_api import Page, sync_playwright

import rl4reason
from benchmarks.record import record
from rl4reason.workdirs.jsonl import write_rows
from rl4reason.workdirs.kinds import TrainWorkdir

_GROUPS, _ROWS = 25, 8


def made_up_run(path: Path, steps: int, ending: str = "") -> None:
  """Writes a run whose responses have about 500 characters, and end in `ending`."""
  rng, workdir = random.Random(0), TrainWorkdir(path)
  words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 8))) for _ in range(3000)]
  workdir.rollouts.mkdir(parents=True)
  workdir.write_config({"seed": 0})

  def rollout(step: int) -> dict[str, Any]:
    terms = {"correct": float(rng.random() < step / steps), "style": round(rng.random(), 3)}
    text = " ".join(rng.choices(words, k=(tokens := rng.randint(20, 150))))
    verdict = {"reward": sum(terms.values()), "terms": terms, "right": terms["correct"] > 0}
    rest = {"advantage": rng.gauss(0, 1), "finish": "stop", "tokens": tokens, "revealed": 0}
    return {"response": text + ending} | verdict | rest

  for step in range(1, steps + 1):
    groups = (
      {"step": step, "group": n, "problem_id": f"{step}-{n}", "question": f"Is it {step * n}?"}
      | {"answer": "yes", "trained": True, "rollouts": [rollout(step) for _ in range(_ROWS)]}
      for n in range(_GROUPS)
    )
    lines = "".join(json.dumps(group) + "\n" for group in groups)
    workdir.rollouts_at(step).write_bytes(gzip.compress(lines.encode(), 1))
  rows = [
    {"step": n, "seconds": 1, "reward": n / steps, "mine": n * n} for n in range(1, steps + 1)
  ]
  write_rows(workdir.metrics, rows)


@contextlib.contextmanager
def browser() -> Iterator[Page]:
  """Yields a tab of the system's Chromium, which can look up no host."""
  with sync_playwright() as driver:
    options = ["--host-resolver-rules=MAP * ~NOTFOUND"]
    chromium = driver.chromium.launch(executable_path=shutil.which("chromium"), args=options)
    yield chromium.new_page(viewport={"width": 1250, "height": 900})
    chromium.close()


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--screenshot", type=Path)
  screenshot, seconds = parser.parse_args().screenshot, dict[str, float]()

  @contextlib.contextmanager
  def timed(name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    tab.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")  # Drawn.
    seconds[name] = round(time.perf_counter() - started, 2)

  with tempfile.TemporaryDirectory() as folder, browser() as tab:
    made_up_run(Path(folder, "run"), 100_000 // (_GROUPS * _ROWS))
    with timed("writing"):
      rl4reason.report(folder, page := Path(folder, "report.html"))
    with timed("loading"):
      tab.goto(page.as_uri())
      tab.get_by_text("100,000 of 100,000").wait_for()
    for name, action in {
      "search": lambda: tab.fill("[name=text]", "e t"),
      "sort": lambda: tab.select_option("[name=sort]", "advantage"),
      "clear": lambda: tab.click("#clear"),
      "high reward but wrong": lambda: tab.click("#suspects"),
    }.items():
      with timed(name):
        action()
    if screenshot:
      tab.screenshot(path=screenshot)
    figures = {"rollouts": 100_000, "megabytes": page.stat().st_size / 1e6, "seconds": seconds}
  record("report_page", "make bench-report-page", figures)


if __name__ == "__main__":
  main()
