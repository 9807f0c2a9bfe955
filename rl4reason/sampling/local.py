"""The decode engine as a `Generator`, for any number of samples in bounded memory."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from rl4reason.data.example import Example
from rl4reason.models.model import Model
from rl4reason.rollouts.prompt_config import PromptConfig
from rl4reason.rollouts.responses import Response
from rl4reason.rollouts.sampling_config import SamplingConfig, token_limits
from rl4reason.sampling.decoding.engine import Engine
from rl4reason.sampling.decoding.rows import Request
from rl4reason.sampling.environments import Environment
from rl4reason.sampling.prompts import Prompter
from rl4reason.sampling.sampler import check_fits


class LocalGenerator:
  """Samples responses from a model on this machine's devices."""

  def __init__(
    self,
    model: Model,
    prompt: PromptConfig,
    sampling: SamplingConfig,
    environment: Environment | None = None,
  ) -> None:
    self._model, self._sampling = model, sampling
    self._prompter = Prompter(model.tokenizer, prompt, environment)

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
        # The engine passes over finished rows, and the others keep their random numbers.
        skipped = [dataclasses.replace(row, finish="length") for row in group.rollouts[:skip]]
        group = dataclasses.replace(group, rollouts=(*skipped, *group.rollouts[skip:]))
        yield Request(group, data, place)

    limit = token_limits(self._sampling)[-1]
    engine = Engine(self._model, dataclasses.replace(self._sampling, max_new_tokens=limit))
    engine.submit(requests())
    following = start
    for finished in itertools.chain(engine.run(), [[]]):
      for request, group in finished:
        ready[request.number] = list(map(self._prompter.response, group.rollouts[skip:]))
      while following in ready:
        yield ready.pop(following)
        following += 1
