"""Examples to token ids, and rollouts back to text. Nothing else tokenises a prompt or a reply."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from rl4reason.data.example import Example, Turn
from rl4reason.data.images import Message, Picture, pictures_in
from rl4reason.models.tokenizer import Tokenizer
from rl4reason.rollouts.groups import Group, Rollout, Tokens, TokenSource
from rl4reason.rollouts.prompt_config import PromptConfig
from rl4reason.rollouts.responses import Response
from rl4reason.sampling.environments import Environment, Episode
from rl4reason.sampling.messages import ChatFormat, plain_text, tokenised

_REMEMBERED = 8192  # Messages. A chat template is slow beside a small model.
_ANY_IMAGE = Picture(0, (1, 1), lambda: NotImplemented)  # A template never looks at its pixels.


class Prompter:
  """Applies one `PromptConfig`, and any environment, with one tokenizer."""

  def __init__(
    self, tokenizer: Tokenizer, config: PromptConfig, environment: Environment | None = None
  ) -> None:
    self.tokenizer, self.environment, self.config = tokenizer, environment, config
    self._chat = ChatFormat(tokenizer, config) if config.template == "chat" else None
    config.check()
    if self._chat:  # A prefill may be the start of a response, which has the template's own in it.
      self.config = dataclasses.replace(
        config, prefill=config.prefill.removeprefix(self._chat.prefill)
      )
    self._opening = (self._chat.prefill if self._chat else "") + self.config.prefill
    self._gap = self._chat.gap if self._chat and not self._opening else ""
    self._ids = functools.lru_cache(_REMEMBERED)(tokenizer.encode)
    self._rendered = functools.lru_cache(_REMEMBERED)(self._render)

  def message(self, example: Example | str) -> Message:
    """What the user says first."""
    example = Example(example, "") if isinstance(example, str) else example
    return Episode(self.environment, example).opening if self.environment else example.message()

  def render(self, example: Example | str) -> str:
    """The prompt as text."""
    return self._text(self.message(example), True)

  def encode(self, example: Example | str) -> np.ndarray:
    """The prompt as ids, with a start token exactly where the model expects one."""
    return self._encode(self.message(example), True)

  def start(
    self, example: Example, prefixes: Sequence[Tokens | Rollout] = ((),), script: Tokens = ()
  ) -> Group:
    """A group yet to be sampled, whose turns any environment will answer."""
    message = self.message(example)
    partner = functools.partial(_Conversation, self, example) if self.environment else None
    group = Group.start(self._encode(message, True), prefixes, script)
    return dataclasses.replace(
      group, images=_by_key(message), partner=partner, example=example, tokenizer=self.tokenizer
    )

  def with_responses(self, group: Group) -> Group:
    """Returns a sampled group with each of its rollouts decoded as a response."""
    return dataclasses.replace(group, responses=list(map(self.response, group.rollouts)))

  def answered(self, rollout: Rollout, reply: Message) -> Rollout:
    """`rollout`, whose last turn has ended, with the reply to that and the opening of the next."""
    ids, stop_ids = self._encode(reply, False), self.tokenizer.stop_ids
    # The template would end the turn a second time.
    ids = ids[1:] if len(ids) and rollout.tokens[-1] in stop_ids and ids[0] in stop_ids else ids
    more = Rollout.given(ids, TokenSource.OBSERVATION)
    turn = Turn(self.last_turn(rollout), reply)
    longer = rollout.then(dataclasses.replace(more, images=_by_key(reply), turns=(turn,)))
    return dataclasses.replace(longer, turn_start=len(longer.tokens))

  def answering(self, example: Example, solution: str | None) -> str:
    """A worked solution as a response, without first lines that the prompt already ends with."""
    if not solution:
      return ""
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

  def continuation(self, rollout: Rollout) -> str:
    """The text of a rollout's last turn, without its stop token."""
    tokens = rollout.tokens[rollout.turn_start :]
    stopped = len(tokens) and tokens[-1] in self.tokenizer.stop_ids
    return self.tokenizer.decode(tokens[:-1] if stopped else tokens).removeprefix(self._gap)

  def last_turn(self, rollout: Rollout) -> str:
    return self._opening + self.continuation(rollout)

  def response(self, rollout: Rollout) -> Response:
    turns = (*rollout.turns, Turn(self.last_turn(rollout)))
    text = "\n".join(turn.text for turn in turns)
    return Response(
      text, rollout.tokens.copy(), rollout.finish, turns, environment=rollout.environment
    )

  def _text(self, message: Message, is_first: bool) -> str:
    return self._rendered(tuple(x if isinstance(x, str) else _ANY_IMAGE for x in message), is_first)

  def _render(self, message: Message, is_first: bool) -> str:
    config = self.config
    if not self._chat:
      text = plain_text(message, self.tokenizer)
      return config.fill(text) if is_first else text + config.prefill
    if not is_first:
      return self._chat.reply(message) + config.prefill
    return self._chat.opening((*message, config.instruction)) + config.prefill

  def _encode(self, message: Message, is_first: bool) -> np.ndarray:
    text, start = self._text(message, is_first), self.tokenizer.hf.bos_token
    written_out = bool(self._chat or not is_first or (start and text.startswith(start)))
    encode = functools.partial(self._ids, add_special_tokens=not written_out)
    return tokenised(text, pictures_in(message), self.tokenizer, encode)


class _Conversation:
  """The `Partner` of one row."""

  def __init__(self, prompter: Prompter, example: Example) -> None:
    assert prompter.environment
    self._prompter, self._played = prompter, 0
    self._episode = Episode(prompter.environment, example)

  def __call__(self, rollout: Rollout) -> Rollout:
    for turn in rollout.turns[self._played :]:  # Those of a hint.
      self._episode.step(turn.text)
    self._played = len(rollout.turns) + 1
    rollout = dataclasses.replace(rollout, environment=self._episode.environment)
    if rollout.finish == "length":
      return rollout
    reply = self._episode.step(self._prompter.last_turn(rollout))
    return rollout if reply is None else self._prompter.answered(rollout, reply)


def _by_key(message: Message) -> dict[int, Picture]:
  return {image.key: image for image in pictures_in(message)}
