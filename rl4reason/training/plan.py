"""Predicts an experiment's memory on some devices, by compiling its real programs for them."""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from rl4reason.data.images import Picture, key_of
from rl4reason.devices.compiling import AotCompiler
from rl4reason.devices.memory_plan import added_bytes, memory_breakdown, verdict
from rl4reason.devices.mesh import Tree, bytes_per_device, shard_count
from rl4reason.devices.properties import memory_bytes
from rl4reason.learner.learner import make_learner
from rl4reason.learner.optimizer import make_optimizer
from rl4reason.learner.state import to_checkpoint
from rl4reason.methods.es import updated_weights
from rl4reason.methods.evolution.members import MemberWeights
from rl4reason.methods.evolution.noise import seed_of
from rl4reason.methods.evolution.population import trials
from rl4reason.models.decoder import Decoder
from rl4reason.models.loading import architecture_of
from rl4reason.models.model import Model
from rl4reason.models.precision import compute_dtype, dtype_as
from rl4reason.models.tokenizer import scratch_tokenizer
from rl4reason.models.vision.processor import plain_processor
from rl4reason.models.weights import abstract_lora, abstract_params
from rl4reason.rewards.scoring import ScoredGroup, Scores
from rl4reason.rollouts.groups import Group, Rollout, TokenSource
from rl4reason.runtime.defaults import value_of
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.settings import copy_sections, override
from rl4reason.sampling.decoding.memory import cache_budget
from rl4reason.sampling.decoding.planning import plan_sampler
from rl4reason.sampling.decoding.requests import Request
from rl4reason.sampling.decoding.sizes import tuning_for
from rl4reason.sampling.decoding.weights import SamplerWeights, SharedWeights
from rl4reason.sampling.image_tokens import ids_of
from rl4reason.sampling.sampler import requests_for
from rl4reason.training.config import Config, stage_configs
from rl4reason.training.model_setup import mesh_of
from rl4reason.training.sizing import MemoryModel, needs_remat, with_sizes

SUGGESTED_LORA_RANK = 16
_SIZES = ("model.remat", "micro_batch_tokens", "sampling.max_rows")

_log = logging.getLogger(__name__)


class _Parts(NamedTuple):
  """The arrays and programs of a step that depend on the training method."""

  requests: list[Request]
  sampler_weights: SamplerWeights
  arrays: dict[str, Tree]
  update: dict[str, Any]  # Programs, by name.
  noise: list[Any]  # The programs that make the sampler's weights.


def plan(config: Config, devices: Sequence[Any]) -> dict[str, Any]:
  """Returns the memory of the largest stage, with every prompt and response at its limit.

  If the run does not fit, the result's `suggestion` has flags with which it does, or is None.
  """
  found = _plan(config, devices)
  if found["fits"]:
    return found
  for changes in _smaller_runs(config, devices):
    flags = [f"--config.{key}={value}" for key, value in changes.items()]
    _log.info("It does not fit. Compiling it with %s.", " ".join(flags))
    if (smaller := _plan(_changed(config, changes), devices))["fits"]:
      return found | {
        "suggestion": {"flags": flags, "bytes_per_device": smaller["bytes_per_device"]}
      }
  return found | {"suggestion": None}


def refuse_if_too_large(config: Config, devices: Sequence[Any]) -> None:
  """Refuses a run whose weights, gradient and optimiser's state cannot fit, and names a fix."""
  stages = sized_stages(config, devices)
  needed, limit = max(x.least for x in stages), memory_bytes(mesh := stages[0].model.mesh)
  if devices[0].platform == "cpu":  # Its devices share one memory, also with those left idle.
    limit = limit * len(devices) // mesh.size
  if needed <= limit:
    return
  fix = "Use more devices, or a smaller model."
  if changes := next(_smaller_runs(config, devices), None):
    flags = (f"--config.{key}={x}" for key, x in changes.items() if key not in _SIZES)
    fix = f"It should fit with {' '.join(flags)}."
  raise UserError(
    f"Training {config.model.path or 'this model'} takes at least {needed / 2**30:.1f} GiB on each "
    f"device, which has {limit / 2**30:.1f}. {fix}"
  )


def sized_stages(config: Config, devices: Sequence[Any]) -> list[MemoryModel]:
  """Returns each stage's config and abstract model, with the sizes that `train` would choose."""
  stages, model = stage_configs(config).values(), _abstract_model(config, devices)
  model = model.with_decoder(remat=needs_remat(model, stages))
  return [MemoryModel(model, with_sizes(stage, model)) for stage in stages]


def _plan(config: Config, devices: Sequence[Any]) -> dict[str, Any]:
  stages = sized_stages(config, devices)
  found = verdict(stages[0].model.mesh, lambda: [_plan_stage(x.config, x.model) for x in stages])
  return found | {"host_bytes": max(x.host for x in stages)}


def _smaller_runs(config: Config, devices: Sequence[Any]) -> Iterator[dict[str, Any]]:
  """Yields changes to the config that the memory formula accepts, the least drastic first.

  Sizes and remat leave the experiment as it is. LoRA, a 4-bit base and shorter responses do not.
  """
  ranks: list[dict[str, Any]] = [{}]
  if not config.model.lora_rank and not config.es.noise_rank:
    ranks.append({"model.lora_rank": SUGGESTED_LORA_RANK})
  if config.algorithm.has_gradient and not config.model.quantise:
    ranks.append(ranks[-1] | {"model.quantise": "nf4"})
  limit = config.sampling.max_new_tokens
  limits = [{"sampling.max_new_tokens": limit >> n} for n in range(1, 4) if limit >> n >= 64]
  unsized = {"micro_batch_tokens": Config().micro_batch_tokens, "model.remat": None}
  unsized["sampling.max_rows"] = Config().sampling.max_rows
  for shorter, rank in sorted(
    itertools.product([{}, *limits], ranks), key=lambda x: "model.quantise" in x[1]
  ):
    stages = sized_stages(_changed(config, unsized | shorter | rank), devices)
    remat = stages[0].model.decoder.remat
    if all(x.fits() for x in stages):
      sizes = {
        "model.remat": remat,
        "micro_batch_tokens": min(x.config.micro_batch_tokens for x in stages),
        "sampling.max_rows": min(x.config.sampling.max_rows for x in stages),
      }
      yield rank | shorter | sizes


def _changed(config: Config, changes: dict[str, Any]) -> Config:
  override(changed := copy_sections(config), changes)
  return changed


def _abstract_model(config: Config, devices: Sequence[Any]) -> Model:
  settings, mesh = config.model, mesh_of(config, devices)
  arch = architecture_of(settings)
  dtype = compute_dtype(settings.dtype, arch, mesh)
  # No text is involved, so any tokenizer will do.
  processor = plain_processor(arch.vision) if arch.vision else None
  tokenizer = dataclasses.replace(scratch_tokenizer(""), processor=processor)
  decoder, variables = (
    Decoder(arch, dtype),
    {"params": abstract_params(arch, mesh, settings.quantise)},
  )
  model = Model(decoder, variables, tokenizer, mesh, {}, {}).with_image_tokens(
    settings.image_tokens
  )
  model = model.with_frozen_encoder() if settings.freeze_encoder else model
  if rank := settings.lora_rank:
    lora = abstract_lora(arch, mesh, rank, encoder=not settings.freeze_encoder)
    model = model.with_variables(lora=lora)
  frozen = {name: x for name, x in model.variables.items() if name != model.trained_collection}
  return model.with_variables(**jax.tree.map(lambda x: x.update(dtype=dtype_as(x, dtype)), frozen))


def _plan_stage(config: Config, model: Model) -> dict[str, Any]:
  starts, finished = _longest_groups(config, model)
  names = ("micro_batch_tokens", "sampling.max_rows")
  sizes = {name: value_of(config, name) for name in names}
  sizes |= {"model.remat": model.decoder.remat, "model.dtype": model.decoder.dtype}
  if (held := MemoryModel(model, config).update.resident) > memory_bytes(model.mesh):
    reason = "The weights and the optimiser's state alone are too large."
    return {"bytes_per_device": held, "concurrent_rows": None, "refused": reason}
  longest = len(finished[0].rollouts[0].tokens)
  sampling_config = dataclasses.replace(
    config.sampling, max_new_tokens=longest, max_turn_tokens=None
  )
  parts = (
    _evolution(config, model, starts)
    if not config.algorithm.has_gradient
    else _descent(config, model, starts, finished)
  )
  arrays = {"weights": model.variables, **parts.arrays, "sampler_weights": parts.sampler_weights}
  size = {name: bytes_per_device(tree) for name, tree in arrays.items()}
  resident = size["weights"] + size.get("optimizer", 0)
  # The sampler reads in place any array that already has the dtype and the sharding that it needs.
  originals = {id(x) for x in jax.tree.leaves(model.variables)}
  copies = [x for x in jax.tree.leaves(parts.sampler_weights) if id(x) not in originals]
  sampling = resident + bytes_per_device(copies)
  budget = cache_budget(model, memory_bytes(model.mesh) - sampling)
  tuning = tuning_for(model, config.sampling.max_new_tokens)
  inputs = parts.sampler_weights, parts.requests, sampling_config
  sampler = plan_sampler(
    model, *inputs, dataclasses.replace(tuning, cache_bytes=budget), AotCompiler()
  )
  arrays["cache"], with_cache = sampler.cache, sampling + bytes_per_device(sampler.cache)
  phases = {
    "prefill": with_cache + max(map(added_bytes, sampler.prefill), default=0),
    "decode": with_cache + added_bytes(sampler.decode),
    **({"noise": sampling + max(map(added_bytes, parts.noise))} if parts.noise else {}),
    **{
      name: resident + size.get("gradient", 0) + added_bytes(x) for name, x in parts.update.items()
    },
  }
  if gradient := parts.update.get("gradient"):
    # Its arguments are the weights, which are counted already, and the micro-batch.
    phases["gradient"] += max(
      0, gradient.memory_analysis().argument_size_in_bytes - size["weights"]
    )
  return {
    "bytes_per_device": max(phases.values()),
    "concurrent_rows": sampler.rows,
    "settings": sizes,
    "phases": phases,
    "arrays": memory_breakdown(model.mesh, arrays),
  }


def _descent(config: Config, model: Model, starts: list[Group], finished: list[Group]) -> _Parts:
  learner = make_learner(
    model,
    config.objective,
    make_optimizer(config.optimizer),
    imitation=config.guide.imitation(),
    micro_batch_tokens=config.micro_batch_tokens,
  )
  state, n = learner.init(model), config.samples_per_prompt
  # Every response must have a loss, whatever the objective would make of its reward.
  advantages = None if config.objective.has_critic else [np.ones(n)] * len(finished)
  scored = [
    ScoredGroup(x, Scores(np.ones(n), {}), collected_for=config.objective) for x in finished
  ]
  batch = learner.make_batch(scored, advantages)
  others = {name: x for name, x in to_checkpoint(state).items() if name != "weights"}
  arrays = {"optimizer": others, "gradient": state.params[state.collection]}
  requests = requests_for(model, starts, config.sampling, jax.random.key(0))
  return _Parts(requests, SharedWeights(model).weights, arrays, learner.compile(state, batch), [])


def _evolution(config: Config, model: Model, starts: list[Group]) -> _Parts:
  seed, noise, update = seed_of(jax.random.key(0)), AotCompiler(), AotCompiler()
  members = MemberWeights(model, seed, config.es, config.sampling.max_rows, run=noise)
  trained = model.variables[model.trained_collection]
  updated_weights(trained, seed, np.arange(config.es.population), config.es, update)
  per_shard = len(starts) // config.es.teams if members.is_exclusive else config.sampling.max_rows
  count = shard_count(model.mesh, "batch") * per_shard
  first = list(itertools.islice(trials(starts, config.es, jax.random.key(0)), count))
  return _Parts(first, members.weights, {}, {"update": update.programs[0]}, noise.programs)


def _longest_groups(config: Config, model: Model) -> tuple[list[Group], list[Group]]:
  """Returns a step's groups before sampling, and an update's after. Random tokens share little."""
  arch, rng, new = model.decoder.arch, np.random.default_rng(0), config.sampling.max_new_tokens
  if (prompt := min(config.data.max_prompt_tokens, arch.context - new)) < 1:
    raise UserError(f"{new} new tokens leave no room in the model's context of {arch.context}.")
  replies = min(config.sampling.max_observation_tokens, arch.context - new - prompt)
  replies *= config.has_turns

  def start() -> Group:
    given = _observation(prompt, model, rng)
    group = Group.start(given.tokens, [()] * config.samples_per_prompt)
    return dataclasses.replace(group, images=given.images, sampling=config.sampling)

  def sampled(_: Rollout) -> Rollout:
    own = Rollout.given(rng.integers(arch.vocab_size, size=new), TokenSource.POLICY)
    return _observation(replies, model, rng).then(own)

  starts = [start() for _ in range(config.prompts_per_step)]
  update = starts[: config.prompts_per_step // config.mini_batches]
  return starts, [dataclasses.replace(g, rollouts=tuple(map(sampled, g.rollouts))) for g in update]


def _observation(length: int, model: Model, rng: np.random.Generator) -> Rollout:
  """Returns `length` observed tokens, with as many images of the largest size as fit in them."""
  tokens, images = rng.integers(model.decoder.arch.vocab_size, size=length), {}
  if processor := model.tokenizer.processor:
    from PIL import Image

    unit = processor.vision.patch * processor.vision.merge
    _, rows, columns = processor.layout((unit * max(1, math.isqrt(length // 2)),) * 2)
    size = columns * unit, rows * unit
    load = functools.partial(Image.new, "RGB", size)
    each = math.prod(processor.layout(size))
    for start in range(0, length - each - 1, each + 1):
      image = Picture(key_of(rng.random()), size, load)
      images[image.key], tokens[start : start + each] = image, ids_of(image, processor).ravel()
  return dataclasses.replace(Rollout.given(tokens, TokenSource.OBSERVATION), images=images)
