"""Times decoding with few rows: beside transformers, and with drafts on real GSM8K responses."""

import argparse
import dataclasses
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rl4reason.runtime.process import configure_process

configure_process()

import jax
import torch
import transformers

import rl4reason
from benchmarks.record import record
from rl4reason.sampling.prompts import Prompter
from rl4reason.sampling.sampler import sample

_SMALL, _LARGER = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M-Instruct"


def _in_turns(runs: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, list[float]]:
  """Returns each run's seconds in each round, without the time spent compiling."""
  compiling, seconds = [0.0], {name: list[float]() for name in runs}

  def count(event: str, duration_secs: float, **_: object) -> None:
    compiling[0] += duration_secs * event.endswith(
      ("backend_compile_duration", "mlir_module_duration")
    )

  jax.monitoring.register_event_duration_secs_listener(count)
  for _ in range(rounds):
    for name, run in runs.items():
      started, compiling[0] = time.perf_counter(), 0.0
      run()
      seconds[name].append(round(time.perf_counter() - started - compiling[0], 1))
  return seconds


def _against_transformers(rounds: int) -> None:
  model = rl4reason.load_model(_SMALL, dtype="float32")
  theirs = transformers.AutoModelForCausalLM.from_pretrained(_SMALL, dtype=torch.float32)
  prompts = torch.randint(1000, (8, 32), generator=torch.Generator().manual_seed(0))
  groups = [rl4reason.Group.start(prompt, [()]) for prompt in prompts.tolist()]
  config = rl4reason.SamplingConfig(768, ignore_stop_tokens=True, draft_tokens=0)
  options = {"do_sample": True, "top_k": 0, "min_new_tokens": 768, "max_new_tokens": 768}
  runs = {
    "rl4reason": lambda: sample(model, groups, config, jax.random.key(0)),
    "transformers": lambda: theirs.generate(prompts, attention_mask=prompts >= 0, **options),
  }
  record("few_rows", "make bench-few-rows", {"seconds": _in_turns(runs, rounds)})


def _drafts(gsm8k: Path, rounds: int) -> None:
  model = rl4reason.load_model(_LARGER).for_inference()
  prompter, figures = Prompter(model.tokenizer, rl4reason.PromptConfig()), {}
  examples = rl4reason.load_examples(rl4reason.Dataset(gsm8k, limit=2))
  for example, rows in zip(examples, (8, 1), strict=True):
    groups, steps, samples = [prompter.start(example, [()] * rows)], dict[str, int](), set[Any]()

    def run(
      name: str,
      drafts: int | None,
      groups: Any = groups,
      steps: Any = steps,
      samples: Any = samples,
    ) -> None:
      config = dataclasses.replace(rl4reason.SamplingConfig(256, 0.6), draft_tokens=drafts)
      (group,), stats = sample(model, groups, config, jax.random.key(0))
      steps[name] = stats.decode_steps
      samples.add(tuple(row.tokens.tobytes() for row in group.rollouts))

    runs = {"drafts": lambda: run("drafts", None), "plain": lambda: run("plain", 0)}
    seconds = _in_turns(runs, rounds)
    figures[rows] = {
      "seconds": seconds,
      "decode_steps": steps,
      "samples_are_equal": len(samples) == 1,
    }
    record("drafts", "make bench-few-rows", {"rows": figures})


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("parts", nargs="*", default=["transformers", "drafts"])
  parser.add_argument("--gsm8k", type=Path, required=True)
  parser.add_argument("--rounds", type=int, default=2)
  args = parser.parse_args()
  if "transformers" in args.parts:
    _against_transformers(args.rounds)
  if "drafts" in args.parts:
    _drafts(args.gsm8k, args.rounds)


if __name__ == "__main__":
  main()
