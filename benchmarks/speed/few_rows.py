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
from rl4reason.devices.properties import fastest_dtype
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


def _against_transformers(dtype: Any, rounds: int) -> dict[str, list[float]]:
  model = rl4reason.load_model(_SMALL, dtype=dtype).for_inference()
  theirs = transformers.AutoModelForCausalLM.from_pretrained(_SMALL, dtype=dtype)
  prompts = torch.randint(1000, (8, 32), generator=torch.Generator().manual_seed(0))
  groups = [rl4reason.Group.start(prompt, [()]) for prompt in prompts.tolist()]
  config = rl4reason.SamplingConfig(768, ignore_stop_tokens=True, draft_tokens=0)
  options = {"do_sample": True, "top_k": 0, "min_new_tokens": 768, "max_new_tokens": 768}
  runs = {
    "rl4reason": lambda: sample(model, groups, config, jax.random.key(0)),
    "transformers": lambda: theirs.generate(prompts, attention_mask=prompts >= 0, **options),
  }
  return _in_turns(runs, rounds)


def _with_drafts(model: Any, groups: list[Any], rounds: int) -> dict[str, Any]:
  steps, tokens, samples = dict[str, int](), dict[str, int](), set[Any]()

  def run(name: str, drafts: int | None) -> None:
    config = dataclasses.replace(rl4reason.SamplingConfig(256, 0.6), draft_tokens=drafts)
    found, stats = sample(model, groups, config, jax.random.key(0))
    steps[name], tokens[name] = stats.decode_steps, stats.tokens
    samples.add(tuple(row.tokens.tobytes() for group in found for row in group.rollouts))

  runs = {"drafts": lambda: run("drafts", None), "plain": lambda: run("plain", 0)}
  seconds = _in_turns(runs, rounds)
  counts = {"decode_steps": steps, "tokens": tokens, "samples_are_equal": len(samples) == 1}
  return {"seconds": seconds, **counts}


def _drafts(gsm8k: Path, rounds: int) -> None:
  model = rl4reason.load_model(_LARGER).for_inference()
  prompter, figures = Prompter(model.tokenizer, rl4reason.PromptConfig()), {}
  examples = iter(rl4reason.load_examples(rl4reason.Dataset(gsm8k, limit=16)))
  for prompts, rows in ((1, 8), (1, 1), (4, 8)):
    groups = [prompter.start(next(examples), [()] * rows) for _ in range(prompts)]
    figures[prompts * rows] = _with_drafts(model, groups, rounds)
    record("drafts", "make bench-few-rows", {"dtype": model.decoder.dtype, "rows": figures})


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("parts", nargs="*", default=["transformers", "drafts"])
  parser.add_argument("--gsm8k", type=Path, required=True)
  parser.add_argument("--rounds", type=int, default=2)
  args = parser.parse_args()
  if "transformers" in args.parts:
    dtypes = dict.fromkeys(["float32", fastest_dtype(jax.devices()[0])])
    seconds = {dtype: _against_transformers(dtype, args.rounds) for dtype in dtypes}
    record("few_rows", "make bench-few-rows", {"seconds": seconds})
  if "drafts" in args.parts:
    _drafts(args.gsm8k, args.rounds)


if __name__ == "__main__":
  main()
