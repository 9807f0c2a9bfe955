"""Robo2VLM on real episodes: what the text gives away, and SmolVLM's accuracy."""

import collections
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags

import rl4reason
from benchmarks.record import record
from rl4reason.robo2vlm.asking import NONE_OF_THESE
from rl4reason.robo2vlm.shards import read_questions
from rl4reason.runtime.files import read_json
from rl4reason.runtime.process import configure_process
from rl4reason.workdirs.jsonl import read_rows

_DATA = flags.DEFINE_string("data", "data", "The folder that holds robot/.")
_WORKDIR = flags.DEFINE_string("workdir", "runs/robo2vlm", "Keeps the outputs, to resume.")
_PARTS = flags.DEFINE_list("parts", "leaks,smolvlm", "Each gets a record of its own.")
_DRAWS, _FOLDS = 8, 5


def _questions(robot: Path, name: str, seed: int, workdir: Path) -> Path:
  if not ((output := workdir / f"{name}-{seed}") / "contact_sheet.png").exists():
    rl4reason.run_robo2vlm(rl4reason.Robo2VlmConfig(robot / name, seed=seed), output)
  return output


def _features(row: dict[str, Any], place: int) -> list[str]:
  words = re.findall(r"\w+", choice := row["choices"][place])
  rank = sorted(row["choices"], key=len).index(choice)
  asked = [f"{x} {y}" for x in re.findall(r"\w+", row["question"]) for y in (words[0], place)]
  return [choice, *words, *asked, f"place {place}", f"length rank {rank}"]


def _blind_accuracy(rows: list[dict[str, Any]]) -> float:
  """Of a logistic regression on each choice's text and place, tested on other episodes."""
  from sklearn import feature_extraction, linear_model, model_selection

  pairs = [(row, place) for row in rows for place in range(len(row["choices"]))]
  hasher = feature_extraction.FeatureHasher(2**14, input_type="string")
  inputs, episodes = (
    hasher.transform(_features(*x) for x in pairs),
    [x["episode"] for x, _ in pairs],
  )
  right = np.array([row["correct_answer"] == place for row, place in pairs])
  scores = model_selection.cross_val_predict(
    linear_model.LogisticRegression(max_iter=300),
    *(inputs, right),
    groups=episodes,
    cv=model_selection.GroupKFold(min(_FOLDS, len(set(episodes)))),
    method="decision_function",
  )
  ends = np.cumsum([len(row["choices"]) for row in rows])[:-1]
  picks = [x.argmax() for x in np.split(scores, ends)]
  return float(np.mean([x == row["correct_answer"] for x, row in zip(picks, rows, strict=True)]))


def _leaked(row: dict[str, Any]) -> dict[str, Any]:
  choices = [
    NONE_OF_THESE if i == row["correct_answer"] else x for i, x in enumerate(row["choices"])
  ]
  return row | {"choices": choices}


def text_alone(folders: Iterable[Path]) -> dict[str, Any]:
  """Returns, for each family, the accuracy of a model that sees no image, beside chance.

  The control has one of the reference's leaks: "None of the above" in a fifth, and right.
  """
  families, figures = collections.defaultdict[str, list[Any]](list), {}
  for path in (path for folder in folders for path in sorted(folder.glob("*.parquet"))):
    for row in read_questions(path):
      families[row["tag"]].append(row | {"image": None})
  for tag, rows in families.items():
    chance = float(np.mean([1 / len(row["choices"]) for row in rows]))
    control = [_leaked(row) if i % 5 == 0 else row for i, row in enumerate(rows)]
    figures[tag] = {
      "questions": len(rows),
      "chance": chance,
      "margin": 1.96 * (chance * (1 - chance) / len(rows)) ** 0.5,
      "text_only": _blind_accuracy(rows),
      "with_a_planted_leak": _blind_accuracy(control),
    }
  return figures


def _leaks(robot: Path, workdir: Path) -> dict[str, Any]:
  """Draws questions from DROID several times. Bridge's samples have only 10 steps."""
  families = text_alone([_questions(robot, "droid", seed, workdir) for seed in range(_DRAWS)])
  return {"droid": read_json(workdir / "droid-0/results.json")["questions"], "families": families}


def _smolvlm(robot: Path, workdir: Path) -> dict[str, Any]:
  config: Any = rl4reason.load_config("robo2vlm_smolvlm")
  config.data.train.path = config.data.eval = questions = _questions(robot, "droid", 0, workdir)
  rl4reason.train(config, workdir / "smolvlm")
  before, *_, after = read_rows(workdir / "smolvlm/evaluations.jsonl")
  chances = collections.defaultdict(list)
  for example in rl4reason.load_examples(rl4reason.Dataset(questions, split="test")):
    for name in ("all", example.subject):
      chances[name].append(1 / len(example.options or ()))
  return {
    str(name): {"questions": len(x), "chance": float(np.mean(x))}
    | {
      when: y["by_subject"].get(name, y["accuracy"])
      for when, y in (("before", before), ("after", after))
    }
    for name, x in chances.items()
  }


def main(_: list[str]) -> None:
  configure_process()
  robot, workdir = Path(_DATA.value, "robot").absolute(), Path(_WORKDIR.value)
  for part in _PARTS.value:
    figures = {"leaks": _leaks, "smolvlm": _smolvlm}[part](robot, workdir)
    record(f"robo2vlm_{part}", "make bench-robo2vlm", figures)


if __name__ == "__main__":
  app.run(main)
