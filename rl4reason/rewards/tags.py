"""A reward for the form of a response."""

import dataclasses
import re
from collections.abc import Sequence

from rl4reason.data.example import Example
from rl4reason.rollouts.responses import Response


@dataclasses.dataclass(slots=True)
class TagFormat:
  """Reward 1 if the response is exactly these blocks, such as <think>...</think>, in order."""

  tags: Sequence[str] = ("think", "answer")
  text_after: bool = False  # Whether plain text may follow the last block.

  def __call__(self, example: Example, response: Response) -> float:
    pieces = re.split(f"(</?(?:{'|'.join(map(re.escape, self.tags))})>)", response.text)
    wanted = [mark for tag in self.tags for mark in (f"<{tag}>", f"</{tag}>")]
    outside = pieces[: -1 if self.text_after else None : 4]
    return float(pieces[1::2] == wanted and not "".join(outside).strip())
