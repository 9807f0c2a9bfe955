"""How a question becomes a prompt's text."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from rl4reason.runtime.defaults import auto, fill_unset, is_auto
from rl4reason.runtime.errors import UserError

_SLOT = "{question}"
_NAMED = {
  "raw": _SLOT,
  # Qwen2.5-Math's, which evaluations use for base models too.
  "math": "<|im_start|>system\nPlease reason step by step, and put your final answer within "
  "\\boxed{}.<|im_end|>\n<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n",
}


@dataclasses.dataclass(slots=True)
class PromptConfig:
  # "chat" (the model's own), "math", "raw", or text that holds {question}.
  template: str = auto("chat")
  system: str | None = None  # The system message of a chat; None leaves the template's own.
  instruction: str = auto("")  # Follows every question. By default it asks for the answer format.
  prefill: str = auto("")  # Starts the model's turn.

  def inherit(self, trained_with: Mapping[str, Any]) -> None:
    """Takes the unset fields from a training run's prompt, unless another template was chosen."""
    if is_auto(self.template) or self.template == trained_with.get("prompt.template"):
      own = {key.removeprefix("prompt."): x for key, x in trained_with.items()}
      fill_unset(self, [field.name for field in dataclasses.fields(self)], own)

  def check(self) -> None:
    if self.template not in ("chat", *_NAMED) and _SLOT not in self.template:
      raise UserError(f"A template is chat, math, raw or text with {_SLOT}, not {self.template!r}.")
    if self.system is not None and self.template != "chat":
      raise UserError("A system message needs the chat template; put it in your own template.")

  def messages(self, *turns: Any) -> list[dict[str, Any]]:
    """Returns a chat in which the user speaks first."""
    system = [] if self.system is None else [{"role": "system", "content": self.system}]
    roles = ("user", "assistant")
    return system + [{"role": roles[i % 2], "content": turn} for i, turn in enumerate(turns)]

  def fill(self, question: str) -> str:
    """Returns the prompt under any template but "chat". `str.format` would trip over LaTeX."""
    template = _NAMED.get(self.template, self.template)
    return template.replace(_SLOT, question + self.instruction) + self.prefill
