"""A workload through the real training loop, a step a turn. It must run at other commits too."""

import dataclasses
import json
import time

from rl4reason.runtime.process import configure_process

configure_process()  # As the command line does.

import jax

import rl4reason
from benchmarks.speed import workloads
from benchmarks.speed.turns import Turns, count_compilations
from rl4reason import Proposal, Tokenizer

_REPORTED = (
  *("generated_tokens", "trained_tokens", "seconds_sample", "seconds_update", "idle_slots"),
  *("flops_per_second_sample", "flops_per_second_update", "accuracy", "logprob_gap"),
)


def main() -> None:
  turns = Turns(f"rl4reason {rl4reason.__version__}, jax {jax.__version__}")

  class Pausing(rl4reason.Guide):
    waited = 0.0  # Some commits count a pause as part of their sampling.

    def propose(self, unguided: list[Proposal], tokenizer: Tokenizer, step: int) -> list[Proposal]:
      if step:
        last = json.loads((turns.workdir / "metrics.jsonl").read_text().splitlines()[-1])
        turns.counts.update({name: last[name] for name in _REPORTED})
        if last["seconds"] - last["seconds_sample"] - last["seconds_update"] < self.waited / 2:
          turns.counts["seconds_sample"] -= self.waited
      started = time.perf_counter()
      turns.pause()
      self.waited = time.perf_counter() - started
      return unguided

  count_compilations(turns)
  config = workloads.config_of(turns.workload["name"], turns.workload["gsm8k"])
  config.model.path, config.model.dtype = turns.workload["model"], turns.workload["precision"]
  # A guide is refused without traces, though this one shows none.
  examples = rl4reason.load_examples(config.data.train or ())
  config.data.train = [dataclasses.replace(x, solution=x.answer) for x in examples]
  config.guide, config.steps, config.checkpoint_every = Pausing(), 1000, 1000
  rl4reason.train(config, turns.workdir)


if __name__ == "__main__":
  main()
