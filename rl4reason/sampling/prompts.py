"""Examples to token ids, and rollouts back to text. Nothing else tokenises a prompt or a reply."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from rl4reason.data.chats import ToolCall
from rl4reason.data.example import Example, Turn
from rl4reason.data.images import Message, Picture, pictures_in
from rl4reason.data.values import stated_answer
from rl4reason.models.tokenizer import Tokenizer
from rl4reason.rollouts.config import PromptConfig, TemplateMessage
from rl4reason.rollouts.groups import Group, Rollout, Tokens, TokenSource
from rl4reason.rollouts.responses import Response
from rl4reason.runtime.errors import UserError
from rl4reason.sampling.environments import Environment, Episode, check_tools_are_apart
from rl4reason.sampling.messages import ChatFormat, plain_text, tokenised
from rl4reason.sampling.tools import run_calls

_REMEMBERED = 8192  # Messages. A chat template is slow beside a small model.
_OPEN_THOUGHT = re.compile(r"(?s)<(think|thinking|thought|reasoning)>(?!.*</\1>)")
_ANY_IMAGE = Picture(0, (1, 1), lambda: NotImplemented)  # A template never looks at its pixels.


class _Text(NamedTuple):
  """A prompt or a reply, with a placeholder for each of its images."""

  text: str
  images: list[Picture]
  prefill: str = ""  # The example's own, with which `text` ends.


class Prompter:
  """Applies one `PromptConfig`, and any environment, with one tokenizer."""

  def __init__(
    self, tokenizer: Tokenizer, config: PromptConfig, environment: Environment | None = None
  ) -> None:
    self.tokenizer, self.environment, self.config = tokenizer, environment, config
    self._chat = ChatFormat(tokenizer, config) if config.template == "chat" else None
    config.check()
    check_tools_are_apart(config.tools, environment)
    if self._chat:  # A prefill may be the start of a response, which has the template's own in it.
      self.config = dataclasses.replace(
        config, prefill=config.prefill.removeprefix(self._chat.prefill)
      )
    self._opening = (self._chat.prefill if self._chat else "") + self.config.prefill
    self._gap = self._chat.gap if self._chat and not self._opening else ""
    self._ids = functools.lru_cache(_REMEMBERED)(tokenizer.encode)
    self._rendered_chat = (
      functools.lru_cache(_REMEMBERED)(self._chat.opening) if self._chat else None
    )
    self._rendered_reply = functools.lru_cache(_REMEMBERED)(self._render_reply)

  def message(self, example: Example | str) -> Message:
    """Returns what the user asks, which an environment may replace."""
    example = Example(example) if isinstance(example, str) else example
    return Episode(self.environment, example).opening if self.environment else example.message()

  def render(self, example: Example | str) -> str:
    """Returns the prompt as text."""
    return self._prompt(example).text

  def encode(self, example: Example | str) -> np.ndarray:
    """Returns the prompt as ids, with a start token exactly where the model expects one."""
    return self._encode(self._prompt(example), is_first=True)

  def start(
    self, example: Example, prefixes: Sequence[Tokens | Rollout] = ((),), script: Tokens = ()
  ) -> Group:
    """Returns a group yet to be sampled, whose turns any tools and environment will answer."""
    prompt, has_turns = self._prompt(example), self.environment or self.config.tools
    group = Group.start(self._encode(prompt, is_first=True), prefixes, script)
    rows = group.rollouts
    return dataclasses.replace(
      group,
      rollouts=tuple(dataclasses.replace(x, prefill=prompt.prefill) for x in rows)
      if prompt.prefill
      else rows,
      images=_by_key(prompt.images),
      partner=functools.partial(_Conversation, self, example) if has_turns else None,
      example=example,
      tokenizer=self.tokenizer,
    )

  def with_responses(self, group: Group) -> Group:
    """Returns a sampled group with each of its rollouts decoded as a response."""
    return dataclasses.replace(group, responses=list(map(self.response, group.rollouts)))

  def answered(self, rollout: Rollout, turn: Turn) -> Rollout:
    """Returns `rollout`, whose last `turn` has ended, with its reply and the next's opening."""
    reply, stop_ids = turn.reply, self.tokenizer.stop_ids
    text = self._rendered_reply(_without_pixels(reply), turn.replied_by)
    ids = self._encode(_Text(text, pictures_in(reply)), is_first=False)
    # The template would end the turn a second time.
    ids = ids[1:] if len(ids) and rollout.tokens[-1] in stop_ids and ids[0] in stop_ids else ids
    more = Rollout.given(ids, TokenSource.OBSERVATION)
    turn = dataclasses.replace(turn, text=self.last_turn(rollout))
    longer = rollout.then(dataclasses.replace(more, images=_by_key(reply), turns=(turn,)))
    return dataclasses.replace(longer, turn_start=len(longer.tokens))

  def answering(self, example: Example, solution: str | None) -> str:
    """Returns a worked solution as a response, without any opening that the prompt ends with.

    If the prompt has opened a thought that the solution never closes, the response closes it first.
    Otherwise the whole solution would be a thought, which holds no answer.
    """
    if not solution:
      return ""
    text = self._after_opening(example, solution)
    # A template of the user's own may mention the tag, and opens a thought only by ending in it.
    opening = "".join(re.findall(r"<\w+>\s*\Z", self.config.template)) + self._opening
    opening += "" if example.earlier_turns else example.prefill
    opened = _OPEN_THOUGHT.search(opening)
    is_only_a_thought = example.answer not in text and not (
      stated_answer(text) or re.search(r"\d", text) or example.earlier_turns
    )
    if opened and not is_only_a_thought and (closing := f"</{opened[1]}>") not in text:
      return f"{closing}\n\n{text}"
    return text

  def _after_opening(self, example: Example, solution: str) -> str:
    if example.prefill and not example.earlier_turns:
      return solution.removeprefix(self._opening).removeprefix(example.prefill)
    if (opening := self._opening.strip()) and solution.startswith(opening):
      return solution.removeprefix(opening).removeprefix(self._opening.partition(opening)[2])
    if example.earlier_turns:
      return self._gap + solution
    prompt, lines = self.render(example).rstrip(), solution.splitlines(keepends=True)
    # Only the template's own lines count: a question may end as its solution starts.
    if prompt.endswith(example.question.rstrip()) or lines[0].strip() not in prompt:
      return self._gap + solution
    ends = range(len(lines), 0, -1)
    given = next((n for n in ends if prompt.endswith("".join(lines[:n]).rstrip())), 0)
    return "".join(lines[given:]) if given else self._gap + solution

  def calls_in(self, turn: str) -> list[ToolCall]:
    """Returns the tool calls that the text of a turn makes."""
    return self._chat.calls_in(turn) if self._chat else []

  def written(self, turn: Turn) -> str:
    """Returns an expert's turn as the model would write it, with its tool calls."""
    if not turn.tool_calls or self.calls_in(turn.text):
      return turn.text
    if not (self._chat and self.config.tools):
      raise UserError(
        f"A trace calls the tool '{turn.tool_calls[0].name}'. Offer it in prompt.tools."
      )
    return self._chat.with_calls(turn.text, turn.tool_calls)

  def continuation(self, rollout: Rollout) -> str:
    """Returns the text of a rollout's last turn, without its stop token."""
    tokens = rollout.tokens[rollout.turn_start :]
    stopped = len(tokens) and tokens[-1] in self.tokenizer.stop_ids
    text = self.tokenizer.decode(tokens[:-1] if stopped else tokens)
    return text if rollout.prefill and not rollout.turns else text.removeprefix(self._gap)

  def last_turn(self, rollout: Rollout) -> str:
    """Returns the text of a rollout's last turn, with the start that the prompt gave it."""
    return self._opening + ("" if rollout.turns else rollout.prefill) + self.continuation(rollout)

  def response(self, rollout: Rollout) -> Response:
    """Returns a rollout as a reward sees it."""
    turns = (*rollout.turns, Turn(self.last_turn(rollout)))
    text = "\n".join(turn.text for turn in turns)
    return Response(
      text,
      rollout.tokens.copy(),
      rollout.finish,
      turns,
      environment=rollout.environment,
      prefill=self._opening + rollout.prefill,
      special_tokens=self.tokenizer.special_tokens,
    )

  def _prompt(self, example: Example | str) -> _Text:
    example, config = Example(example) if isinstance(example, str) else example, self.config
    message = self.message(example)
    if not self._rendered_chat:
      text = config.fill(plain_text(message, self.tokenizer), example.history)
      if any(earlier.images for earlier in example.history):
        raise UserError(f"{example} has images in its earlier turns. Use the chat template.")
      return _Text(text + example.prefill, pictures_in(message), example.prefill)
    chat, prefill = config.chat(example, message if self.environment else None)
    text = self._rendered_chat(tuple(x._replace(parts=_without_pixels(x.parts)) for x in chat))
    prefill = prefill.removeprefix(self._opening)
    images = [image for said in chat for image in pictures_in(said.parts)]
    return _Text(text + config.prefill + prefill, images, prefill)

  def _render_reply(self, reply: Message, role: str) -> str:
    if not self._chat:
      return plain_text(reply, self.tokenizer) + self.config.prefill
    if role == "user":
      return self._chat.reply([TemplateMessage(role, reply)]) + self.config.prefill
    results = [TemplateMessage(role, (self._chat.as_plain_text(str(result)),)) for result in reply]
    return self._chat.reply(results) + self.config.prefill

  def _encode(self, given: _Text, *, is_first: bool) -> np.ndarray:
    start = self.tokenizer.hf.bos_token
    written_out = bool(self._chat or not is_first or (start and given.text.startswith(start)))
    encode = functools.partial(self._ids, add_special_tokens=not written_out)
    return tokenised(given.text, given.images, self.tokenizer, encode)


class _Conversation:
  """The `Partner` of a row. Tools answer a turn that calls them, and the environment others."""

  def __init__(self, prompter: Prompter, example: Example) -> None:
    self._prompter, self._played = prompter, 0
    self._episode = Episode(prompter.environment, example) if prompter.environment else None

  def __call__(self, rollout: Rollout) -> Rollout:
    prompter, episode = self._prompter, self._episode
    if episode:
      for turn in rollout.turns[self._played :]:  # Those of a hint.
        if turn.replied_by == "user":
          episode.step(turn.text)
      self._played = len(rollout.turns) + 1
      rollout = dataclasses.replace(rollout, environment=episode.environment)
    if rollout.finish == "length":
      return rollout
    text = prompter.last_turn(rollout)
    if calls := prompter.calls_in(text):
      results = run_calls(prompter.config.tools, calls)
      return prompter.answered(rollout, Turn(text, tuple(results), tuple(calls), "tool"))
    reply = episode.step(text) if episode else None
    return rollout if reply is None else prompter.answered(rollout, Turn(text, reply))


def _without_pixels(message: Message) -> Message:
  """Returns a message whose images are all alike, so that its text can be cached."""
  return tuple(part if isinstance(part, str) else _ANY_IMAGE for part in message)


def _by_key(message: Iterable[str | Picture]) -> dict[int, Picture]:
  return {image.key: image for image in pictures_in(message)}
