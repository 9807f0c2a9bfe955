"""SmolLM2-135M-Instruct learns TextArena's GuessTheNumber, through an OpenEnv server.

An episode hides one of nine numbers, such as 341 to 349, and allows three guesses. Training,
development and test episodes have different ranges. SFT shows guesses that ignore the hints.
"""

import argparse
import contextlib
import json
import random
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import scipy.stats

import rl4reason
from benchmarks.record import RESULTS, ROOT, record
from benchmarks.runs import stage_costs
from rl4reason.runtime import settings
from rl4reason.runtime.process import configure_process
from rl4reason.workdirs.jsonl import read_rows
from rl4reason.workdirs.kinds import TrainWorkdir

_GUESSES = 3
_TENS = random.Random(0).sample(range(1, 100), 99)
_SPLITS = {"train": _TENS[:60], "dev": _TENS[60:70], "test": _TENS[70:]}


def episodes(split: str, each: int) -> list[rl4reason.Example]:
  """Returns `each` episodes for every range of a split."""
  return [
    rl4reason.Example(
      f"Guess my number, from {ten}1 to {ten}9.",
      extra={"seed": 1000 * ten + n, "low": 10 * ten + 1, "high": 10 * ten + 9},
    )
    for n in range(each)
    for ten in _SPLITS[split]
  ]


def blind_game(example: rl4reason.Example) -> rl4reason.Example:
  """Returns a trace of random guesses. It shows the form of a move, and nothing of how to play."""
  rng, low = random.Random(example.extra["seed"]), example.extra["low"]
  *earlier, last = map(str, rng.sample(range(low, low + 9), _GUESSES))
  turns = [rl4reason.Turn(x, (rng.choice([" higher", " lower"]),)) for x in earlier]
  return rl4reason.Example(example.question, "", last, earlier_turns=turns, extra=example.extra)


def hint(observation: dict[str, Any]) -> str:
  """Shortens the game's message to a word, since a CPU pays for every token."""
  if "You are playing" in (text := observation["text"]):
    return ""
  return " invalid" if "invalid" in text else f" {text.split()[-1][:-1]}"


def arguments(example: rl4reason.Example) -> dict[str, Any]:
  """In training, every rollout gets a secret of its own. With one for a group, luck dominates."""
  is_held_out = example.extra["low"] // 10 not in _SPLITS["train"]
  return {**example.extra, "guesses": _GUESSES} | (
    {} if is_held_out else {"seed": random.getrandbits(31)}
  )


def move(turn: str) -> dict[str, str]:
  return {"message": f"[{turn.strip()}]"}


def won(example: rl4reason.Example, response: rl4reason.Response) -> dict[str, float]:
  return {"correct": float(response.environment.observation["won"])}


won.needs_answer = False  # type: ignore[attr-defined]


def get_config(url: str, split: str) -> rl4reason.Config:
  config = rl4reason.Config(steps=24, prompts_per_step=2, samples_per_prompt=48)
  # A chat template would take ten tokens for each hint.
  config.model.path, config.prompt.template = "HuggingFaceTB/SmolLM2-135M-Instruct", "raw"
  config.environment = rl4reason.OpenEnv(url, reset=arguments, action=move, observation=hint)
  config.data.train, config.data.eval = episodes("train", 8), episodes(split, 9)
  config.reward, config.optimizer.learning_rate = won, 5e-5
  config.sampling.max_new_tokens, config.evaluation.every = 24, 0 if split == "test" else 8
  sft = {
    "method": "sft",
    "data.transform": blind_game,
    "optimizer.learning_rate": 1e-4,
    "prompts_per_step": 8,
  }
  config.stages = [rl4reason.Stage("sft", sft, steps=8), rl4reason.Stage("rl")]
  return config


@contextlib.contextmanager
def game_server(port: int) -> Iterator[str]:
  with socket.create_server(("127.0.0.1", port), backlog=1024) as listener:
    command = [
      sys.executable,
      "-m",
      "benchmarks.experiments.guessing_server",
      str(listener.fileno()),
    ]
    process = subprocess.Popen(command, pass_fds=[listener.fileno()], cwd=ROOT)
  try:
    httpx.get(f"{(url := f'http://127.0.0.1:{port}')}/health", timeout=300)
    yield url
  finally:
    process.kill()


def _figures(config: rl4reason.Config, folder: Path) -> dict[str, Any]:
  results, workdir = rl4reason.train(config, folder), TrainWorkdir(folder)
  steps = {name: stage["step"] for name, stage in results["stages"].items()}
  return {
    "seed": config.seed,
    "by_step": {x["step"]: x["accuracy"] for x in read_rows(workdir.evaluations)},
    **{name: stage["accuracy"] for name, stage in results["stages"].items()},
    "wins": {
      name: "".join(
        str(int(x["scores"]["correct"][0])) for x in read_rows(workdir.held_out_at(step))
      )
      for name, step in steps.items()
    },
    "rl_costs": stage_costs(folder, "rl"),
  }


def _gain(runs: Sequence[dict[str, Any]]) -> dict[str, list[float]]:
  """Returns RL's gain over SFT, with 95% intervals paired by episode, and by seed."""
  wins = np.array([[list(map(int, x["wins"][name])) for name in ("sft", "rl")] for x in runs])
  gains = wins[:, 1] - wins[:, 0]
  means = {"over_episodes": gains.mean(0), "over_seeds": gains.mean(1)}
  return {
    name: [x.mean(), *scipy.stats.ttest_1samp(x, 0).confidence_interval()]
    for name, x in means.items()
    if len(x) > 1
  }


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--folder", type=Path, default=Path("runs/guessing"))
  parser.add_argument("--port", type=int, default=8765)
  parser.add_argument("--tune", nargs="*", metavar="KEY=VALUE", help="Runs on the development set.")
  args = parser.parse_args()
  configure_process()
  with game_server(args.port) as url:
    if args.tune is not None:
      config, name = get_config(url, "dev"), " ".join(args.tune) or "default"
      settings.override(config, dict(x.split("=") for x in args.tune))
      figures = _figures(config, args.folder / settings.digest(name))
      stored = RESULTS / "guessing_tuning.json"
      trials = json.loads(stored.read_text())["trials"] if stored.exists() else {}
      trials[name] = figures["by_step"]
      record(
        "guessing_tuning", "python -m benchmarks.experiments.guessing --tune", {"trials": trials}
      )
      return
    runs = []
    for seed in (1, 2, 3):
      config = get_config(url, "test")
      config.seed = seed
      runs.append(_figures(config, args.folder / f"seed-{seed}"))
      record("guessing", "make bench-guessing", {"runs": runs, "gain": _gain(runs)})


if __name__ == "__main__":
  main()
