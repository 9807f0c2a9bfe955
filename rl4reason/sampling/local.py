"""Generates text with a model on this machine's devices."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from rl4reason.data.example import Example
from rl4reason.models.model import Model
from rl4reason.rollouts.config import PromptConfig, SamplingConfig, token_limits
from rl4reason.rollouts.responses import Response
from rl4reason.runtime import settings
from rl4reason.sampling.agents import Counterpart
from rl4reason.sampling.decoding.requests import Request, check_fits
from rl4reason.sampling.prompts import Prompter
from rl4reason.sampling.sampler import Sampler, sample


class LocalGenerator:
  """Samples responses from a model on this machine's devices."""

  def __init__(
    self,
    model: Model,
    prompt: PromptConfig,
    sampling: SamplingConfig,
    counterpart: Counterpart | None = None,
  ) -> None:
    self._model, self._sampling = model, sampling
    self._prompter = Prompter(model.tokenizer, prompt, counterpart)

  def generate(
    self, examples: Sequence[Example], n: int, seed: int, start: int = 0, skip: int = 0
  ) -> Iterator[list[Response]]:
    """Yields responses as `Generator` describes. One that fills the context ends there."""
    context, key = self._model.decoder.arch.context, jax.random.key_data(jax.random.key(seed))
    data, ready = np.asarray(key), dict[int, list[Response]]()

    def requests() -> Iterator[Request]:
      for place in range(start, len(examples)):
        group = self._prompter.start(examples[place], [()] * n)
        if len(group.prompt) >= context:
          ready[place] = []
          continue
        check_fits(group, self._model, 1)
        # The sampler passes over finished rows, and the others keep their random numbers.
        skipped = [dataclasses.replace(row, finish="length") for row in group.rollouts[:skip]]
        group = dataclasses.replace(group, rollouts=(*skipped, *group.rollouts[skip:]))
        yield Request(group, data, place)

    limit = token_limits(self._sampling)[-1]
    sampler = Sampler(dataclasses.replace(self._sampling, max_new_tokens=limit))
    following = start
    with sampler.set_weights(self._model):
      sampler.submit(requests())
      for finished in itertools.chain(iter(sampler.take, []), [[]]):
        for request, group in finished:
          ready[request.number] = list(map(self._prompter.response, group.rollouts[skip:]))
        while following in ready:
          yield ready.pop(following)
          following += 1


def generate(
  model: Model,
  prompts: Sequence[str | Sequence[Mapping[str, Any]]],
  *,
  images: Sequence[Any] | None = None,
  template: str | None = None,
  system: str | None = None,
  tools: Sequence[Callable[..., Any]] = (),
  template_kwargs: dict[str, Any] | None = None,
  max_new_tokens: int = 256,
  temperature: float = 0.0,
  top_k: int = 0,
  top_p: float = 1.0,
  stop: Sequence[str] = (),
  seed: int = 0,
) -> list[str]:
  """Returns the continuation of each prompt, which is a text or a list of messages.

  `images` has an image, or a list of them, for each prompt. Without a `template`, a model from a
  training run gets that run's prompt, and any other model its own chat template. With `tools`, the
  model's last turn is returned. A stop string stays in the text that it ends.
  """
  if isinstance(prompts, str):
    raise TypeError("generate takes a list of prompts, not one string.")
  if any(isinstance(prompt, Mapping) for prompt in prompts):
    raise TypeError("generate takes a list of prompts. Put a single chat in a list: [messages].")
  if images is not None and (not isinstance(images, list | tuple) or len(images) != len(prompts)):
    raise TypeError("generate takes a list of images with one entry for each prompt.")
  config = SamplingConfig(max_new_tokens, temperature, top_k, top_p, stop)
  config.stop = stop or model.trained_with.get("sampling.stop", ())
  settings.check(config)
  prompt = PromptConfig(system=system) if template is None else PromptConfig(template, system)
  prompt.tools, prompt.template_kwargs = tools, template_kwargs
  prompt.inherit(model.trained_with)
  prompter = Prompter(model.tokenizer, prompt)
  pairs = zip(prompts, images or [()] * len(prompts), strict=True)
  examples = [
    Example(x, images=own) if isinstance(x, str) else Example.from_chat(x, images=own)
    for x, own in pairs
  ]
  starts = list(map(prompter.start, examples))
  groups = sample(model, starts, config, jax.random.key(seed)).groups
  return [prompter.continuation(group.rollouts[0]) for group in groups]
