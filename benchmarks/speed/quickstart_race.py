"""Trains the quick start's task in rl4reason and in TRL, a step of each in turn.

TRL's fastest step has bfloat16 weights, which round most updates away. So a short race times that
step, and a second gives TRL float32 weights, until each answers half of the held-out problems.
Evaluations are not timed.
"""

import argparse
import contextlib
import tempfile
from pathlib import Path
from typing import Any

import transformers

import rl4reason
from benchmarks.record import record
from benchmarks.speed.peer_settings import PeerSearch
from benchmarks.speed.trainers import Report, speedup, steps
from rl4reason.data import dataset

_GOAL, _EVALUATE_EVERY = 0.5, 4
# The precisions that TRL chooses among, and the most steps.
_RACES = {"fastest": (("bfloat16", "mixed", "float32"), 16), "to_goal": (("mixed", "float32"), 47)}


def _workload() -> dict[str, Any]:
  """Returns the quick start's settings as JSON, with its problems in the order that it draws."""
  config: Any = rl4reason.load_config("grpo_quickstart")
  examples, sampling = rl4reason.load_examples(config.data.train), config.sampling
  last = config.optimizer.decay_steps
  drawn = dataset.draw(len(examples), config.seed, 0, last * config.prompts_per_step)
  held_out = rl4reason.load_examples(config.data.eval)[: config.evaluation.problems]
  tokenizer = transformers.AutoTokenizer.from_pretrained(config.model.path)
  texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])

  def row(example: rl4reason.Example) -> dict[str, Any]:
    prompt = config.prompt.template.format(question=example.question)
    return {"prompt": prompt, "answer": example.answer, "solution": example.solution}

  return {
    "name": "quickstart",
    "model": config.model.path,
    "steps": last - 1,  # A step is reported when the next one starts.
    "prompts_per_step": config.prompts_per_step,
    "samples_per_prompt": config.samples_per_prompt,
    "new_tokens": sampling.max_new_tokens,
    "temperature": sampling.temperature,
    "trl": {
      "learning_rate": config.optimizer.learning_rate,
      "max_steps": last,  # The rate falls linearly to zero.
      "adam_beta1": config.optimizer.b1,
      "scale_rewards": "none",
      "loss_type": "dapo",
    },
    "stop_ids": [i for i, text in enumerate(texts) if any(x in text for x in sampling.stop)],
    "rows": [row(examples[i]) for i in drawn],
    "held_out": list(map(row, held_out)),
    "evaluate_every": _EVALUATE_EVERY,
    "release_memory": False,
  }


def _has_arrived(reports: list[Report]) -> bool:
  return bool(reports) and reports[-1].get("held_out_accuracy", 0) >= _GOAL


def _figures(reports: list[Report]) -> Report:
  """Returns one trainer's figures. Its time to the goal counts its first step, which compiles."""
  seconds = [round(x["seconds"], 2) for x in reports]
  accuracies = {n: x.get("held_out_accuracy") for n, x in enumerate(reports, 1)}
  return {
    "version": reports[0]["version"],
    "steps_to_goal": len(reports) if _has_arrived(reports) else None,
    "seconds_to_goal": round(sum(seconds)) if _has_arrived(reports) else None,
    "held_out_accuracy": {step: x for step, x in accuracies.items() if x is not None},
    "seconds": seconds,
    "peak_gib": round(reports[-1]["peak_gib"], 2),
  }


def _race(race: str) -> None:
  precisions, most_steps = _RACES[race]
  workload, reports = _workload(), {"rl4reason": list[Report](), "trl": list[Report]()}
  with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as running:
    fastest = PeerSearch(workload, folder := Path(name)).fastest("trl", precisions)
    trainers = {
      "rl4reason": steps("quickstart", workload, folder / "ours"),
      "trl": steps("trl", workload | fastest, folder / "trl"),
    }
    for trainer in trainers.values():
      running.callback(trainer.close)
    for _ in range(min(most_steps, workload["steps"])):
      for who in [who for who in trainers if not _has_arrived(reports[who])]:
        reports[who].append(next(trainers[who]))
      if (both := min(map(len, reports.values()))) > 1:
        ratio = speedup(reports["rl4reason"][:both], [reports["trl"]])
        figures = {"goal": _GOAL, "step_speedup": ratio, "trl_settings": fastest}
        figures |= {who: _figures(own) for who, own in reports.items()}
        record(f"quickstart_race_{race}", "make bench-quickstart-race", figures, show=False)


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("races", nargs="*", default=list(_RACES))
  for race in parser.parse_args().races:
    _race(race)


if __name__ == "__main__":
  main()
