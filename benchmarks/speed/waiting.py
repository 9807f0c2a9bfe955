"""Times 256 rollouts of four turns, whose environment takes 0.2 s for each call."""

import asyncio
import random
import time
from collections.abc import Callable
from typing import Any

import jax

import rl4reason
from benchmarks.record import record
from rl4reason.runtime.process import configure_process

_TURNS, _SECONDS, _ROUNDS = 4, 0.2, 3


class Blocking(rl4reason.Environment):
  """Takes `delay()` seconds to reset, and to answer each turn."""

  def __init__(self, delay: Callable[[], float]) -> None:
    self.delay, self.turns = delay, 0

  def reset(self, example: rl4reason.Example) -> Any:
    time.sleep(self.delay())

  def step(self, turn: str) -> Any:
    time.sleep(self.delay())
    return self.reply(turn)

  def reply(self, turn: str) -> str | None:
    self.turns += 1
    return None if self.turns == _TURNS else str(len(turn))


class Awaiting(Blocking):
  async def reset(self, example: rl4reason.Example) -> None:
    await asyncio.sleep(self.delay())

  async def step(self, turn: str) -> str | None:
    await asyncio.sleep(self.delay())
    return self.reply(turn)


def main() -> None:
  configure_process()
  config = rl4reason.load_config("grpo_tiny")
  model, examples = rl4reason.init_model(config.model), rl4reason.load_examples("echo:train")[:32]
  sampling = rl4reason.SamplingConfig(256, stop=list("01234"))
  environments = {
    "instant": Blocking(lambda: 0),
    "blocking": Blocking(lambda: _SECONDS),
    "async": Awaiting(lambda: _SECONDS),
    "random": Blocking(lambda: random.uniform(0, 2 * _SECONDS)),
  }
  seconds, samples = {name: list[float]() for name in environments}, set()
  for _ in range(1 + _ROUNDS):
    for name, environment in environments.items():
      started, key = time.perf_counter(), jax.random.key(0)
      groups = rl4reason.rollout(
        model, examples, n=8, key=key, sampling=sampling, environment=environment
      )
      seconds[name].append(round(time.perf_counter() - started, 2))
      responses = [response for group in groups for response in group.responses]
      samples.add(tuple(response.tokens.tobytes() for response in responses))
  figures = {
    "rollouts": len(responses),
    "calls": sum(1 + response.environment.turns for response in responses),
    "seconds_a_call": _SECONDS,
    "seconds": {name: own[1:] for name, own in seconds.items()},
    "samples_are_equal": len(samples) == 1,
  }
  record("waiting", "make bench-waiting", figures)


if __name__ == "__main__":
  main()
