"""Counts the programs that an H100 would compile over many steps, and the rows that it would waste.

The real scheduler, cache and packer run on the host. The programs are replaced by counters.
"""

import argparse
import collections
import dataclasses
import types
from typing import Any
from unittest import mock

import jax
import numpy as np

import rl4reason
from benchmarks.record import record
from rl4reason.devices.mesh import make_mesh
from rl4reason.models.attention.packing import divide, pack
from rl4reason.models.decoder import Decoder
from rl4reason.models.hf.config import read_architecture
from rl4reason.models.hub import HF_CONFIGS
from rl4reason.models.tokenizer import scratch_tokenizer
from rl4reason.sampling.decoding import kv_cache, rows, runner
from rl4reason.sampling.decoding.sizes import tuning_for
from rl4reason.sampling.sampler import Sampler, requests_for

_PACK_TOKENS, _CACHE_BYTES = 16_384, 38 * 2**30  # What `plan` finds for this model on an H100.


def simulate(steps: int, prompts: int, limit: int, median: int) -> dict[str, Any]:
  """Runs steps of `prompts` x 8 responses of Qwen2.5-1.5B, with log-normal lengths."""
  arch, rng = read_architecture(HF_CONFIGS["Qwen/Qwen2.5-1.5B"], ""), np.random.default_rng(0)
  tokenizer = dataclasses.replace(scratch_tokenizer(""), stop_ids=(stop := arch.vocab_size - 1,))
  model = rl4reason.Model(
    Decoder(arch, "bfloat16"), {}, tokenizer, make_mesh(None, jax.devices()[:1]), {}, {}
  )
  gpu: Any = mock.Mock(**{"mesh.devices.flat": [types.SimpleNamespace(platform="gpu")]})
  tuning = dataclasses.replace(tuning_for(gpu, limit), cache_bytes=_CACHE_BYTES)
  config = rl4reason.SamplingConfig(limit, max_rows=256)
  seen, counts = collections.defaultdict[str, set[Any]](set), collections.Counter[str]()

  def shapes(tree: Any) -> tuple[Any, ...]:
    return tuple(map(np.shape, jax.tree.leaves(tree)))

  def decode(self: runner.Runner, _: Any, arrays: Any) -> Any:
    state, inputs, _ = arrays
    seen["decode"].add(shapes(arrays))
    ends = inputs.script == stop
    limits = np.where(ends.any(-1), np.minimum(state.limit, ends.argmax(-1) + 1), state.limit)
    tokens = np.where(ends, stop, rng.integers(1000, size=ends.shape))
    return state.replace(limit=limits, tokens=tokens)

  def script(self: rows.Row, count: int) -> list[int]:
    group, row, gained = self.counters(0)
    left = lengths[group, row] - 1 - gained
    return [-1] * left + [stop] if left < count else []

  weights: Any = mock.Mock(is_exclusive=False, load=lambda x: (None, [[0] * len(y) for y in x]))
  with (
    mock.patch.multiple(runner.Runner, decode=decode, prefill=lambda *_: 0),
    mock.patch.multiple(
      kv_cache, _zeros=lambda _: [0], _gather_pages=lambda *_: 0, reads_pages_fused=lambda *_: True
    ),
    mock.patch.object(rows.Row, "script", script),
  ):
    for _ in range(steps):
      spread = rng.normal(0, 0.7, (prompts, 1)) + rng.normal(0, 0.55, (prompts, 8))
      lengths = np.clip(median * np.exp(spread), 2, limit).astype(int)
      given = (rng.integers(stop, size=size) for size in rng.integers(60, 300, prompts))
      starts = [rl4reason.Group.start(prompt, [()] * 8) for prompt in given]
      with Sampler(config, tuning).set_weights(model, weights) as sampler:
        sampler.submit(requests_for(model, starts, config, jax.random.key(0)))
        groups = [group for some in iter(sampler.take, []) for _, group in some]
      counts.update(tokens=sampler.stats.tokens, slots=sampler.stats.slots)
      sequences = [x.tokens for group in groups for x in group.with_prompts()]
      most = max(64, 16 * _PACK_TOKENS // limit)
      members, size = divide(sequences, arch, "cudnn", tokens=_PACK_TOKENS, rows=most, shards=1)
      for own in members:
        packs = pack([[sequences[i] for i in own]], size, "cudnn")
        seen["gradient"].add(shapes(packs.prefix_tree))
        counts.update(packed=packs.count, pack_slots=size)
  return {
    "programs": {name: len(x) for name, x in seen.items()},
    "live_rows": counts["tokens"] / counts["slots"],
    "live_pack_tokens": counts["packed"] / counts["pack_slots"],
  }


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--steps", type=int, default=20)
  steps, cases = parser.parse_args().steps, {}
  for median in (2048, 512):
    cases[median] = simulate(steps, 32, 8192, median)
    record("program_shapes", "make bench-program-shapes", {"steps": steps, "by_median": cases})


if __name__ == "__main__":
  main()
