"""Looks inside the decoder: where its attention goes, and what tells long thoughts from short."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rl4reason.devices.compiling import compiled
from rl4reason.devices.mesh import sharding
from rl4reason.models.attention.packing import bucket, pack
from rl4reason.models.attention.prefix_tree import UNIT
from rl4reason.models.decoder import Decoder, Variables
from rl4reason.models.model import Model, embed_packs
from rl4reason.rollouts.groups import Group, Rollout, TokenSource
from rl4reason.runtime.errors import UserError
from rl4reason.sampling.image_tokens import image_inputs_of_packs, keys_of

SPANS = ("system", "image", "instruction", "generated")
_QUERIES = 64  # Whose weights exist at one time. It divides `UNIT`.


def attention_of(model: Model, thought: Group) -> tuple[np.ndarray, np.ndarray]:
  """Weights [L, N, keys], over heads, of the N places that predict a token, and each key's span."""
  (whole,), first = thought.with_prompts(), len(thought.prompt) - 1
  length, found = len(whole.tokens), []
  with jax.set_mesh(model.mesh):
    read = _read(model.decoder, model.variables, *_packed(model, whole))
    for start in range(first - first % _QUERIES, length, _QUERIES):
      found.append(np.asarray(_weights(model.decoder, model.variables, *read, np.int32(start))))
  weights = np.concatenate(found, 1)[:, first % _QUERIES :][:, : length - first, :length]
  is_image = whole.tokens < 0
  spans = np.select(
    [whole.source != TokenSource.PROMPT, is_image, np.cumsum(is_image) > 0], [3, 1, 2]
  )
  return weights, spans


def attention_metrics(model: Model, thoughts: Sequence[Group]) -> dict[str, Any]:
  """Means over questions. `by_layer` is of the prompt's last token, as in the paper."""
  by_layer, longest = [], max(len(x.rollouts[0].tokens) for x in thoughts) + 1
  shares, uniform = np.full((2, len(thoughts), longest), np.nan)
  for n, thought in enumerate(thoughts):
    weights, spans = attention_of(model, thought)
    by_span, count = weights @ np.eye(len(SPANS))[spans], weights.shape[1]
    by_layer.append([by_span[:, 0], by_span.mean(1)])
    shares[n, :count] = by_span[..., 1].mean(0)
    uniform[n, :count] = (spans == 1).sum() / (len(thought.prompt) + np.arange(count))
    heat = _heat(model, thought, weights.mean((0, 1)))
  at_prompt, thinking = np.mean(by_layer, 0).swapaxes(1, 2).tolist()
  return {
    "questions": len(thoughts),
    "by_layer": dict(zip(SPANS, at_prompt, strict=True)),
    "by_layer_while_thinking": dict(zip(SPANS, thinking, strict=True)),
    "image_by_position": np.nanmean(shares, 0).tolist(),
    "uniform_by_position": np.nanmean(uniform, 0).tolist(),
    "questions_by_position": np.isfinite(shares).sum(0).tolist(),
    "last_image": heat.tolist(),
  }


def steering_direction(model: Model, thoughts: Sequence[Group]) -> np.ndarray:
  """Returns the direction [layers, width] in the residual stream that lengthens thoughts.

  It is the mean over the longest quarter of the thoughts, minus that over the shortest quarter.
  Both are computed without the images.
  """
  ended = [x for x in thoughts if x.rollouts[0].finish != "length" and len(x.rollouts[0].tokens)]
  ended.sort(key=lambda x: len(x.rollouts[0].tokens))
  if len({len(x.rollouts[0].tokens) for x in ended}) < 2:
    raise UserError(
      f"Steering needs thoughts of unlike lengths, but only {len(ended)} of {len(thoughts)} ended "
      "within the limit, all alike. Allow more tokens or questions, or use another control."
    )
  quarter = max(1, len(ended) // 4)
  long, short = (
    [_residual(model, x) for x in part] for part in (ended[-quarter:], ended[:quarter])
  )
  return direction(np.array(long), np.array(short))


def direction(long: np.ndarray, short: np.ndarray) -> np.ndarray:
  """Returns the mean of `long` minus the mean of `short`, without normalising it."""
  return long.mean(0) - short.mean(0)


def steered(model: Model, vector: np.ndarray) -> Model:
  """Returns a model that adds `vector` [layers, width] to its residual stream."""
  placed = jax.device_put(np.float32(vector), sharding(model.mesh, vector.shape, ()))
  return model.with_variables(steering={"layers": {"vector": placed}})


def _residual(model: Model, thought: Group) -> np.ndarray:
  """Returns the residual stream's mean over the positions that predict the thought's tokens."""
  blind = dataclasses.replace(thought, prompt=thought.prompt[thought.prompt >= 0])
  tokens, prefix_tree, _ = _packed(model, whole := blind.with_prompts()[0])
  span = np.zeros(tokens.shape[-1], np.float32)
  span[len(blind.prompt) - 1 : len(whole.tokens) - 1] = 1
  with jax.set_mesh(model.mesh):
    return np.asarray(_mean_residual(model.decoder, model.variables, tokens, prefix_tree, span))


def _heat(model: Model, thought: Group, weights: np.ndarray) -> np.ndarray:
  """Arranges attention weights on the grid of the last image's last tile, which shows all of it."""
  assert model.tokenizer.processor
  places = np.flatnonzero(thought.prompt < 0)
  image = thought.images[int(keys_of(thought.prompt[places[-1]]))]
  _, rows, columns = model.tokenizer.processor.layout(image.size)
  return weights[places[-rows * columns :]].reshape(rows, columns)


def _packed(model: Model, whole: Rollout) -> tuple[Any, Any, Any]:
  size, recurrence = bucket(len(whole.tokens), UNIT), model.decoder.arch.recurrence
  packs = pack([[whole.tokens]], size, model.kernel, recurrence=recurrence)
  return packs.tokens, packs.prefix_tree, image_inputs_of_packs(packs, whole.images, model)


@compiled(static_argnums=0)
def _read(
  decoder: Decoder, variables: Variables, tokens: Any, prefix_tree: Any, image_inputs: Any
) -> Any:
  inputs = embed_packs(decoder, variables, tokens, prefix_tree, image_inputs)
  return inputs, decoder.apply(variables, *inputs, prefix_tree)[1]


@compiled(static_argnums=0)
def _weights(decoder: Decoder, variables: Variables, inputs: Any, cache: Any, start: Any) -> Any:
  """Runs some tokens again, on the part of the cache that lies before them."""
  x, positions = (jax.lax.dynamic_slice_in_dim(x, start, _QUERIES, 2) for x in inputs)
  past = cache.replace(mask=cache.mask & (jnp.arange(cache.mask.shape[-1]) < start))
  mask = jnp.ones(x.shape[:3], bool)
  _, state = decoder.apply(variables, x, positions, mask, [past], mutable="intermediates")
  weights = state["intermediates"]["layers"]["attention"][:, 0, 0].mean(1)
  return jax.lax.dynamic_update_slice_in_dim(
    weights[..., :-_QUERIES], weights[..., -_QUERIES:], start, 2
  )


@compiled(static_argnums=0)
def _mean_residual(
  decoder: Decoder, variables: Variables, tokens: Any, prefix_tree: Any, span: Any
) -> Any:
  inputs = embed_packs(decoder, variables, tokens, prefix_tree, None)
  _, state = decoder.apply(variables, *inputs, prefix_tree, mutable="intermediates")
  return span @ state["intermediates"]["layers"]["residual"][:, 0, 0] / span.sum()
