"""Makes prompts and worked solutions agree with an answer format, and rewards a response's form."""

import dataclasses
import re
from collections.abc import Sequence

from rl4reason.data.example import Example
from rl4reason.data.values import MARKER
from rl4reason.rewards.extraction import closing_tag, extract_answer, written_as
from rl4reason.rewards.protocol import hooks_of
from rl4reason.rollouts.config import PromptConfig
from rl4reason.rollouts.responses import Response

_FORMATS_OF_DATA_SETS = ("boxed", "<answer>", MARKER)


def instruction_for(reward: object, prompt: PromptConfig, examples: Sequence[Example]) -> str:
  """Returns the sentence that asks for the reward's answer format, or nothing if none is needed.

  A template of the user's own is left as it is written, and so is a prompt that already asks.
  """
  form = hooks_of(reward).answer_format or "last-number"
  if form == "last-number" or prompt.template not in ("chat", "math"):
    return ""
  mark = "boxed" if form == "boxed" else form
  around = f"{prompt.system or ''}{prompt.fill('')}"
  if mark in around or all(_asks_for(mark, x, prompt) for x in examples):
    return ""
  if form == "boxed":
    return "\nPut your final answer within \\boxed{}."
  if closing := closing_tag(form):
    return f"\nPut your final answer between {form} and {closing}."
  return f"\nEnd with a line that has {form} and then your final answer."


def _asks_for(mark: str, example: Example, prompt: PromptConfig) -> bool:
  keeps_system = prompt.system is None and prompt.template == "chat"
  system = [x.text for x in example.history if x.role == "system" and keeps_system]
  return any(mark in text for text in (example.question, *system))


def with_answer_format(example: Example, reward: object) -> Example:
  """Returns `example` with its solution's own final answer in the format that `reward` reads.

  GSM8K's closing "#### 18" becomes a box for a reward that wants one. A solution that states no
  final answer stays as it is: the gold is never written into it.
  """
  form, text = hooks_of(reward).answer_format, example.solution
  if not form or not text or extract_answer(text, form) is not None:
    return example
  for own in _FORMATS_OF_DATA_SETS:
    if (answer := extract_answer(text, own)) is not None:
      working = re.sub(rf"{MARKER}[^#\n]*\Z|<answer>[^<]*</answer>\Z", "", text.rstrip()).rstrip()
      ending = written_as(answer, form)
      return dataclasses.replace(example, solution=f"{working}\n{ending}".lstrip())
  return example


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
