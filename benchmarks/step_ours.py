"""Workload W through the real training loop, a step a turn."""

import sys
from pathlib import Path

import jax

import rl4reason
from benchmarks.turns import Turns
from rl4reason.models.tokenizer import Tokenizer
from rl4reason.runtime.metrics import read_rows
from rl4reason.training.guide import Proposal


def main(workdir: Path) -> None:
  turns = Turns(version=f"rl4reason {rl4reason.__version__}, jax {jax.__version__}")

  class Pausing(rl4reason.Guide):
    def propose(self, unguided: list[Proposal], tokenizer: Tokenizer, step: int) -> list[Proposal]:
      last = read_rows(workdir / "metrics.jsonl")[-1] if step else {}
      turns.pause(
        prompt_tokens=max(len(tokenizer.encode(p.question)) for p in unguided),
        trained_tokens=last.get("trained_tokens"),
        seconds_update=last.get("seconds_update"),
      )
      return unguided

  config = rl4reason.load_config("grpo_workload_w")
  config.guide, config.steps, config.checkpoint_every = Pausing(), 1000, 1000
  rl4reason.train(config, workdir)


if __name__ == "__main__":
  main(Path(sys.argv[1]))
