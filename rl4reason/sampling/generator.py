"""Asks a local or a served model for text, through one interface."""

import dataclasses
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from rl4reason.data.example import Example
from rl4reason.rollouts.config import PromptConfig, SamplingConfig
from rl4reason.rollouts.responses import Response
from rl4reason.runtime.files import PathLike
from rl4reason.sampling.connection import ServerConfig
from rl4reason.sampling.server import ServerGenerator

_LIKE_A_SPECIAL_TOKEN = re.compile(r"<(?=[|\uff5c/A-Za-z][^\s<>]{0,60}>)|\[(?=/?[A-Z_]{4,30}\])")


class Generator(Protocol):
  """Samples responses to examples, from a local model or from a server."""

  def generate(
    self, examples: Sequence[Example], n: int, seed: int, start: int = 0, skip: int = 0
  ) -> Iterator[list[Response]]:
    """Yields `n` responses to each example from `start` on, less the first `skip` of them.

    A response depends on the seed, the example's place and its own number, and not on `n`, `start`
    or `skip`. A question too long for the model, or one that a server refuses, gets no responses.
    """
    ...


def make_generators(
  model: PathLike,
  server: ServerConfig,
  prompt: PromptConfig,
  sampling: SamplingConfig,
  counterpart: Any = None,
  **loading: Any,
) -> Callable[[str], Generator]:
  """Returns a function that makes a generator whose responses start with a given text.

  `model` is a name on the server, if that has a URL. Otherwise `load_model` gets it and `loading`,
  and `counterpart` may be an environment or an `Agent`.
  """

  def starting(start: str) -> PromptConfig:
    return dataclasses.replace(prompt, prefill=start or prompt.prefill)

  if server.url:
    return lambda start: ServerGenerator(server, os.fspath(model), starting(start), sampling)
  # A server's client needs no JAX.
  from rl4reason.models.loading import load_model
  from rl4reason.sampling.local import LocalGenerator

  loaded = load_model(model, **loading).for_inference()
  return lambda start: LocalGenerator(loaded, starting(start), sampling, counterpart)


def case_as_json(case: Mapping[str, Any]) -> str:
  """Returns a case for a judge as JSON, in which no text can be one of the judge's own tokens.

  Otherwise a response could end the user's turn with <|im_end|>, and write the verdict itself.
  """
  text = json.dumps(case, ensure_ascii=False)
  return _LIKE_A_SPECIAL_TOKEN.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
