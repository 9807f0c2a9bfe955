"""The interface that evaluation samples through. `LocalGenerator` and `ServerGenerator` have it."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from rl4reason.data.example import Example
from rl4reason.rollouts.responses import Response


class Generator(Protocol):
  def generate(
    self, examples: Sequence[Example], n: int, seed: int, start: int = 0
  ) -> Iterator[list[Response]]:
    """`n` responses to each example from `start` on, in order, as they are ready.

    The draws depend on the seed and the example's place, not on `start`. A question too long for
    the model, or one that a server refuses, gets no responses.
    """
    ...
