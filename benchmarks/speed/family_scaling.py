"""Times experts and recurrent layers as they grow, and measures the effect of unlike routing."""

import dataclasses
import functools
import sys
import time
from collections.abc import Callable
from typing import Any

from rl4reason.runtime.process import configure_process

configure_process()

import jax
import numpy as np
import optax

import rl4reason
from benchmarks.record import record
from benchmarks.speed.random_models import random_model
from rl4reason.collecting.rollout import sampler_for
from rl4reason.rollouts.groups import Group, Rollout, TokenSource
from rl4reason.sampling.sampler import requests_for, sample

_SMALL = {"num_hidden_layers": 2, "vocab_size": 2048}  # So that the layers are most of the work.
_ROUNDS = 3


def _gradient(model: Any, rows: int, length: int) -> tuple[Callable[[], Any], int]:
  """Returns a function that takes a gradient on random tokens, and the memory that this needs."""
  rng, sampling = np.random.default_rng(0), rl4reason.SamplingConfig(length)
  rollouts = [Rollout.given(x, TokenSource.POLICY) for x in rng.integers(2048, size=(rows, length))]
  group = Group(np.array([1]), tuple(rollouts), sampling=sampling)
  settings = rl4reason.Objective(), optax.identity()
  learner = rl4reason.make_learner(model, *settings, micro_batch_tokens=rows * (length + 1))
  state, batch = learner.init(model), learner.make_batch([group], [np.ones(rows)])
  memory = learner.compile(state, batch)["gradient"].memory_analysis().temp_size_in_bytes
  return lambda: jax.block_until_ready(learner.grads(state, batch)), memory


def _in_turns(calls: list[Callable[[], Any]]) -> list[float]:
  """Returns each call's least time over interleaved rounds, of which the first compiles."""
  seconds = np.zeros((1 + _ROUNDS, len(calls)))
  for place in np.ndindex(seconds.shape):
    started = time.perf_counter()
    calls[place[1]]()
    seconds[place] = time.perf_counter() - started
  return seconds.min(0).round(3).tolist()


def _experts() -> list[dict[str, Any]]:
  shapes, updates, decodes = [(32, 4), (128, 4), (32, 16)], [], list[Any]()
  groups, config = [Group.start([1], [()])], rl4reason.SamplingConfig(128, ignore_stop_tokens=True)
  for count, active in shapes:
    model = random_model("qwen3_moe", num_experts=count, num_experts_per_tok=active, **_SMALL)
    model = model.with_decoder(dtype="bfloat16")
    updates.append(_gradient(model, 64, 127)[0])
    decodes.append(
      functools.partial(sample, model.for_inference(), groups, config, jax.random.key(0))
    )
  times = zip(shapes, _in_turns(updates), _in_turns(decodes), strict=True)
  return [{"experts": n, "active": k, "gradient": x, "sampling": y} for (n, k), x, y in times]


def _lengths() -> list[dict[str, Any]]:
  model = random_model("qwen3_5", layer_types=["linear_attention"] * 2, **_SMALL)
  lengths = 1024, 4096, 8192
  calls, sizes = zip(*(_gradient(model, 1, n - 1) for n in lengths), strict=True)
  rows = zip(lengths, _in_turns(list(calls)), sizes, strict=True)
  return [{"tokens": n, "seconds": x, "bytes": size} for n, x, size in rows]


def _routing() -> dict[str, Any]:
  """Compares the sampler with the trainer in bfloat16. With all experts active, none can differ."""
  figures, rng = {}, np.random.default_rng(0)
  groups = [Group.start(rng.integers(2048, size=32), [()] * 8) for _ in range(2)]
  config = rl4reason.SamplingConfig(64, ignore_stop_tokens=True)
  for name, active in (("routed", 4), ("all_active", 32)):
    model = random_model("qwen3_moe", num_experts_per_tok=active, vocab_size=2048)
    model = model.with_decoder(dtype="bfloat16").for_inference()
    with sampler_for(config).set_weights(model) as sampler:
      sampler.submit(requests_for(model, groups, config, jax.random.key(0)))
      found = [group for some in iter(sampler.take, []) for _, group in some]
    # Only the weights that sampled a group replay its routing.
    for replays, version in ((name, None), ("replayed", model.version))[: 1 + (active < 32)]:
      stamped = [dataclasses.replace(group, version=version) for group in found]
      trainers = np.ravel(rl4reason.logprobs(model, stamped, temperature=1))
      gaps = np.abs(trainers - np.ravel([x.logprobs for group in found for x in group.rollouts]))
      figures[replays] = {"mean": float(gaps.mean()), "largest": float(gaps.max())}
  return figures


if __name__ == "__main__":
  record("routing", "make bench-family-scaling", _routing())
  if sys.argv[1:] != ["routing"]:
    record(
      "family_scaling", "make bench-family-scaling", {"experts": _experts(), "lengths": _lengths()}
    )
