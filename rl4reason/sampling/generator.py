"""The interface that evaluation samples through. `LocalGenerator` and `ServerGenerator` have it."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from rl4reason.data.example import Example
from rl4reason.rollouts.responses import Response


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
