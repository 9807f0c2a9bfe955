"""The task of `tool_task.py` through the real training loop, a step a turn."""

from typing import Any

import rl4reason
from benchmarks.speed import tool_task
from benchmarks.speed.turns import Turns, count_compilations
from rl4reason.runtime.process import configure_process


def main() -> None:
  configure_process()
  turns = Turns(f"rl4reason {rl4reason.__version__}")
  count_compilations(turns)

  def step(run: Any, state: Any) -> Any:
    turns.pause()
    scored = run.collect(state)
    turns.counts["tool_calls"] = scored.metrics.get("tool_calls", 0)
    turns.counts["completion_tokens"] = sum(len(y.tokens) for x in scored for y in x.responses)
    turns.counts["seconds_sample"] = scored.metrics["seconds_sample"]
    return run.update(state, run.learner.make_batch(scored))

  sizes = {name: turns.workload[name] for name in ("prompts_per_step", "samples_per_prompt")}
  config = rl4reason.Config(steps=1000, checkpoint_every=1000, method=step, **sizes)
  config.model.path, config.data.train = turns.workload["model"], tool_task.rows(0, 256)
  config.environment = rl4reason.trl_environment(tool_task.Account)
  config.reward = rl4reason.trl_reward(tool_task.alternating)
  config.sampling.max_new_tokens, config.optimizer.learning_rate = (
    turns.workload["new_tokens"],
    1e-6,
  )
  rl4reason.train(config, turns.workdir)


if __name__ == "__main__":
  main()
