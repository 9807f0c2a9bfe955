"""Workload L: samples responses of log-normal lengths."""

import tempfile
from pathlib import Path

import numpy as np
from absl import app, flags

from benchmarks.record import record
from benchmarks.speed.trainers import figures_of, steps, take_turns

_ROUNDS = flags.DEFINE_integer("rounds", 1, "Timed passes, after one to warm up.", 1)

_PROMPTS, _GROUP = 64, 8
_SIZES = {"prompt_tokens": 32, "new_tokens": 2048, "slots": 32, "warm_up_responses": 64}
_SIZES |= {"layers": 2, "width": 192, "heads": 3, "kv_heads": 1}
# The spread of the logarithm is that of reasoning runs: between prompts, and within a group.
_MEDIAN, _BETWEEN, _WITHIN = 312, 0.7, 0.55


def main(_: list[str]) -> None:
  rng = np.random.default_rng(0)
  spread = rng.normal(0, _BETWEEN, (_PROMPTS, 1)) + rng.normal(0, _WITHIN, (_PROMPTS, _GROUP))
  lengths = np.clip(_MEDIAN * np.exp(spread), 1, _SIZES["new_tokens"]).astype(int)
  workload = _SIZES | {"lengths": lengths.tolist(), "release_memory": False}
  with tempfile.TemporaryDirectory() as name:
    reports = take_turns({"now": steps("long_tail", workload, Path(name))}, _ROUNDS.value)
  tokens, longest = int(lengths.sum()), int(lengths.max())
  if {report["generated_tokens"] for own in reports.values() for report in own[1:]} != {tokens}:
    raise RuntimeError(f"A pass did not sample exactly {tokens} tokens: {reports}")
  summary = {
    "workload": _SIZES | {"responses": lengths.size, "tokens": tokens, "longest": longest},
    "seed": 0,
    "decode_steps_bound": round(1.25 * tokens / _SIZES["slots"] + longest),
  }
  figures = {who: figures_of(own) for who, own in reports.items()}
  record("workload_l", "make bench-l", summary | figures)


if __name__ == "__main__":
  app.run(main)
