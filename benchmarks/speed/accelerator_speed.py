"""The timed steps of `make bench-accelerator`, with the sizes that `train` would choose."""

import dataclasses
import sys
import time
from typing import Any

import jax
import numpy as np

import rl4reason
from benchmarks.speed import partial_rollouts
from benchmarks.speed.accelerator_workload import Workload
from rl4reason.devices.mesh import make_mesh, shard_count
from rl4reason.devices.properties import chip_of
from rl4reason.models.architecture import layer_weights
from rl4reason.models.decoder import Decoder
from rl4reason.models.hf.config import read_architecture
from rl4reason.models.precision import compute_dtype
from rl4reason.models.tokenizer import scratch_tokenizer
from rl4reason.models.weights import init_params
from rl4reason.rollouts.groups import Rollout, TokenSource
from rl4reason.sampling.sampler import Sampled, sample
from rl4reason.training.sizing import needs_remat, with_sizes

Figures = dict[str, Any]


class Trainer:
  """Trains random weights of a workload's shape, and counts the programs that are compiled."""

  def __init__(self, workload: Workload, dtype: Any) -> None:
    arch, mesh = read_architecture(workload.hf_config, "The benchmark's model"), make_mesh()
    # The stop token lies past the known ones, so it comes only where a script forces it.
    self._workload, self._stop, self._programs = workload, arch.vocab_size - 1, 0
    decoder = Decoder(
      dataclasses.replace(arch, known_tokens=self._stop), compute_dtype(dtype, arch, mesh)
    )
    tokenizer = dataclasses.replace(scratch_tokenizer(""), stop_ids=(self._stop,))
    variables = {"params": init_params(decoder.arch, mesh, jax.random.key(0))}
    model = rl4reason.Model(decoder, variables, tokenizer, mesh, workload.hf_config, {})
    config = rl4reason.Config()
    config.data.max_prompt_tokens = workload.prompt_tokens
    config.sampling.max_new_tokens = workload.new_tokens
    model = model.with_decoder(remat=needs_remat(model, [config]))
    self._config = config = with_sizes(config, model)
    optimizer = rl4reason.make_optimizer(config.optimizer)
    self._learner = rl4reason.make_learner(
      model, config.objective, optimizer, micro_batch_tokens=config.micro_batch_tokens
    )
    self._state = self._learner.init(model)
    jax.tree.map(lambda x: x.delete(), variables)  # The state has its own copy.
    jax.monitoring.register_event_duration_secs_listener(self._count)

  def step(self, seed: int) -> Figures:
    """Samples responses with the lengths of `seed`, updates on them, and returns the figures."""
    workload, lengths, self._programs = self._workload, self._workload.lengths(seed), 0
    (groups, stats), seconds = self._sample(lengths, self._config.sampling)
    figures, model = self._update(groups), self._learner.model(self._state)
    arch, chip = model.decoder.arch, chip_of(jax.devices()[0])
    # Each decoding step must read every data shard's weights, and each live prompt and row once.
    weights = (layer_weights(arch) + arch.vocab_size * arch.width) * shard_count(
      model.mesh, "batch"
    )
    tokens = (workload.prompt_tokens * lengths.max(1)).sum() + (lengths**2 / 2).sum()
    cache = tokens * 2 * arch.layers * arch.kv_heads * arch.head_width
    read = float(stats.decode_steps * weights + cache) * np.dtype(model.decoder.dtype).itemsize
    figures |= {
      "seconds": seconds + figures["seconds_update"],
      "seconds_sample": seconds,
      "tokens_per_second": stats.tokens / seconds,
      "live_rows": stats.used_slots / stats.slots,
      "bandwidth_use": chip and read / seconds / (model.mesh.size * chip.bandwidth),
      "programs": self._programs,
    }
    print(figures, file=sys.stderr, flush=True)
    return figures

  def seconds_with_top_p(self, top_p: float) -> float:
    """Returns how long the first step's sampling takes with `top_p`."""
    config = dataclasses.replace(self._config.sampling, top_p=top_p)
    return self._sample(self._workload.lengths(0), config)[1]

  def with_partial_rollouts(self) -> dict[int, Figures]:
    """Returns the tokens, decode steps and seconds of a few steps' sampling, by staleness."""
    model, workload = self._learner.model(self._state), self._workload
    sizes = partial_rollouts.Sizes(4, workload.prompts, workload.group, workload.new_tokens // 4)
    return {x: partial_rollouts.count(model, self._config.sampling, x, sizes) for x in (0, 2)}

  def update_alone(self) -> Figures:
    """Returns the figures of the last of three updates, on a whole sequence for each data shard."""
    workload, rng = self._workload, np.random.default_rng(0)
    groups = []
    for _ in range(shard_count(self._learner.model(self._state).mesh, "batch")):
      prompt, response = (
        rng.integers(self._stop, size=x) for x in (workload.prompt_tokens, workload.new_tokens)
      )
      row = Rollout.given(response, TokenSource.POLICY)
      groups.append(rl4reason.Group(prompt, (row,), sampling=self._config.sampling))
    figures = [self._update(groups) for _ in range(3)][-1]
    del figures["logprob_gap"]  # Nothing was sampled.
    tokens = workload.prompt_tokens + workload.new_tokens
    return figures | {"tokens_per_second_on_each_shard": tokens / figures["seconds_update"]}

  def _sample(self, lengths: np.ndarray, config: rl4reason.SamplingConfig) -> tuple[Sampled, float]:
    rng, workload = np.random.default_rng(self._state.step), self._workload
    prompts = rng.integers(self._stop, size=(workload.prompts, workload.prompt_tokens))
    # A script belongs to a group, so each row is a group. Equal prompts are still shared.
    starts = [
      rl4reason.Group.start(prompt, [()], np.array([-1] * (length - 1) + [self._stop]))
      for prompt, own in zip(prompts, lengths, strict=True)
      for length in own
    ]
    starts = [dataclasses.replace(start, sampling=config) for start in starts]
    started, key = time.perf_counter(), jax.random.key(self._state.step)
    sampled = sample(self._learner.model(self._state), starts, config, key)
    return sampled, time.perf_counter() - started

  def _update(self, groups: list[rl4reason.Group]) -> Figures:
    started, advantages = time.perf_counter(), [[n % 2 - 0.5] for n in range(len(groups))]
    batch = self._learner.make_batch(groups, advantages)
    self._state, metrics = self._learner.train_step(self._state, batch)
    seconds, chip = time.perf_counter() - started, chip_of(jax.devices()[0])
    model = self._learner.model(self._state)
    return {
      "dtype": model.decoder.dtype,
      "kernel": model.kernel,
      "remat": model.decoder.remat,
      "micro_batch_tokens": self._config.micro_batch_tokens,
      "seconds_update": seconds,
      "mfu": chip and metrics["flops_per_second_update"] / (model.mesh.size * chip.flops),
      "logprob_gap": metrics["logprob_gap"],
      "grad_norm": metrics["grad_norm"],
    }

  def _count(self, event: str, duration_secs: float, **_: object) -> None:
    self._programs += event.endswith("backend_compile_duration")
