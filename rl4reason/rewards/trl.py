"""Lets a reward function that was written for TRL score our responses."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from rl4reason.data.chats import ChatMessage
from rl4reason.data.example import Example, Turn
from rl4reason.rewards.scoring import Grade
from rl4reason.rollouts.responses import Response
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.threads import is_async

# A call between tags, as Qwen writes it, or as all that follows the thought, as Llama 3 does.
_CALLS = re.compile(
  r"(?s)<tool_call>.*?(?:</tool_call>|\Z)|(\A|</think>)\s*(?:<\|python_tag\|>|\{).*"
)


def trl_reward(function: Callable[..., Any], weight: float = 1.0) -> "TrlReward":
  """Adapts `function(prompts, completions, **columns)`, which may be an `async def`.

  It is called once for each group, with the row's columns as the data set has them. A value of None
  adds nothing, and a response for which every reward gives None has no advantage.

  Args:
    function: returns a number or None for each completion.
    weight: multiplies those numbers, as TRL's `reward_weights` do.
  """
  if not callable(function):
    raise UserError(
      f"trl_reward takes a function, not {function!r:.60}. Call a reward model in one."
    )
  return TrlReward(function, weight)


@dataclasses.dataclass(frozen=True)
class TrlReward:
  """What `trl_reward` returns."""

  function: Callable[..., Any]
  weight: float = 1.0

  by_group, compares_responses, needs_answer = True, False, False

  @property
  def waits(self) -> bool:
    """Whether the function is an `async def`."""
    return is_async(self.function)

  def __call__(self, example: Example, responses: Sequence[Response]) -> Any:
    values = self.function(**self._accepted(_arguments(example, responses)))
    return self._awaited(values) if inspect.isawaitable(values) else self._weighted(values)

  def _accepted(self, arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(self.function).parameters
    takes_all = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
    return {name: x for name, x in arguments.items() if takes_all or name in parameters}

  async def _awaited(self, values: Any) -> list[Any]:
    return self._weighted(await values)

  def _weighted(self, values: Any) -> list[Any]:
    # NaN is not equal to itself, and TRL treats it as None.
    return [Grade(0, "unscored") if x is None or x != x else self.weight * float(x) for x in values]


class _NoTrainerState:
  def __getattr__(self, name: str) -> NoReturn:
    raise AttributeError(f"trainer_state.{name} does not exist here. Change rewards with stages")


def _arguments(example: Example, responses: Sequence[Response]) -> dict[str, Any]:
  row, environments = example.row(), [response.environment for response in responses]
  prompt = row.get("prompt") or (example.chat() if example.history else example.question)
  return {
    **{
      name: [value] * len(responses)
      for name, value in row.items()
      if name not in ("prompt", "completion")
    },
    "prompts": [prompt] * len(responses),
    "completions": [_completion(x, is_chat=isinstance(prompt, list)) for x in responses],
    "completion_ids": [response.tokens.tolist() for response in responses],
    **({"environments": environments} if any(x is not None for x in environments) else {}),
    "trainer_state": _NoTrainerState(),
    "log_metric": lambda *_: None,
    "log_extra": lambda *_: None,
  }


def _completion(response: Response, *, is_chat: bool) -> Any:
  """Returns what the model wrote after any prefill: text, or for a chat, a list of messages.

  As in TRL, it has no special tokens, and a message's tool calls are not in its content.
  """

  def plain(text: str) -> str:
    for token in response.special_tokens:
      text = text.replace(token, "")
    return text

  if not is_chat:
    return plain(response.text.removeprefix(response.prefill))
  messages: list[dict[str, Any]] = []
  for turn in response.turns or [Turn(response.text)]:
    text = turn.text if messages else turn.text.removeprefix(response.prefill)
    text = _CALLS.sub(r"\1", text).rstrip() if turn.tool_calls else text
    messages.append(ChatMessage("assistant", plain(text), tool_calls=turn.tool_calls).as_json())
    names = [{"name": call.name} for call in turn.tool_calls]
    for place, reply in enumerate(x for x in turn.reply if isinstance(x, str)):
      name = names[place] if place < len(names) else {}
      messages.append({"role": turn.replied_by, **name, "content": reply})
  return messages
