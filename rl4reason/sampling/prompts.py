"""Examples to token ids, and rollouts back to text."""

import dataclasses
import functools
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rl4reason.data.chats import ToolCall
from rl4reason.data.example import Example, Turn
from rl4reason.data.images import Message, Picture, pictures_in
from rl4reason.data.values import stated_answer
from rl4reason.models.tokenizer import Tokenizer
from rl4reason.rollouts.config import PromptConfig, SamplingConfig, TemplateMessage
from rl4reason.rollouts.groups import Group, Rollout, Tokens, TokenSource
from rl4reason.rollouts.responses import Response
from rl4reason.runtime import hosts, threads
from rl4reason.runtime.errors import UserError
from rl4reason.sampling.agents import Agent, Counterpart
from rl4reason.sampling.conversation import converse
from rl4reason.sampling.environments import Adapter, Environment, check_tools_are_apart, openings
from rl4reason.sampling.messages import ChatFormat, plain_text, tokenised
from rl4reason.sampling.plays import Partner
from rl4reason.sampling.tools import schema_of

_REMEMBERED = 8192  # Messages. A chat template is slow beside a small model.
_MOST_PROBES = 32
_OPEN_THOUGHT = re.compile(r"(?s)<(think|thinking|thought|reasoning)>(?!.*</\1>)")
_ANY_IMAGE = Picture(0, (1, 1), lambda: NotImplemented)  # A template never looks at its pixels.


class _Text(NamedTuple):
  """A prompt or a reply, with a placeholder for each of its images."""

  text: str
  images: list[Picture]
  prefill: str = ""  # The example's own, with which `text` ends.


class Prompter:
  """Applies one `PromptConfig`, and any environment or agent, with one tokenizer."""

  def __init__(
    self,
    tokenizer: Tokenizer,
    config: PromptConfig,
    counterpart: Counterpart | None = None,
    schemas: Sequence[Any] = (),
  ) -> None:
    """Takes an environment or an agent as `counterpart`, and the `schemas` of any further tools."""
    self.tokenizer, self.config, self._given = tokenizer, config, config
    self.agent = counterpart if isinstance(counterpart, Agent) else None
    self.environment = environment = None if isinstance(counterpart, Agent) else counterpart
    self.counterpart, self._by_tools = counterpart, {json.dumps(list(schemas)): self}
    if schemas and config.template != "chat":
      raise UserError("An environment's tools need the chat template. Set prompt.template=chat.")
    if self.agent and config.tools:
      raise UserError("An agent passes its own tools in its requests. Leave prompt.tools empty.")
    schemas = [*map(schema_of, config.tools), *schemas]
    is_chat, self._has_tools = config.template == "chat", bool(schemas)
    self._chat = ChatFormat(tokenizer, config.template_kwargs, schemas) if is_chat else None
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

  def for_example(self, example: Example) -> "Prompter":
    """Returns the prompter that also offers the tools of the example's environment."""
    if not isinstance(self.environment, Adapter):
      return self
    schemas = self.environment.schemas(example)
    if (key := json.dumps(list(schemas))) not in self._by_tools:
      self._by_tools[key] = Prompter(self.tokenizer, self._given, self.environment, schemas)
    return self._by_tools[key]

  def render(self, example: Example | str) -> str:
    """Returns the prompt as text. Any environment is opened for its first message, and closed."""
    return self._probe(example).text

  def encode(self, example: Example | str) -> np.ndarray:
    """Returns that prompt as ids, with a start token exactly where the model expects one."""
    return self._encode(self._probe(example), is_first=True)

  def encode_all(self, examples: Sequence[Example], limits: SamplingConfig) -> list[np.ndarray]:
    """Returns the prompts as far as they can be known cheaply. Every host makes the same call.

    An `Environment` object is asked for its first messages. One that must be made is not, since it
    may take a sandbox or a server's session.
    """
    found = [None] * len(examples)
    if isinstance(given := self.environment, Environment):
      settings = min(limits.max_concurrent, _MOST_PROBES), limits.call_seconds
      found = hosts.on_primary(lambda: threads.wait_for(openings(given, examples, *settings)))
    texts = (self.for_example(x)._prompt(x, y) for x, y in zip(examples, found, strict=True))
    return [self._encode(text, is_first=True) for text in texts]

  def start(
    self,
    example: Example,
    prefixes: Sequence[Tokens | Rollout] = ((),),
    script: Tokens = (),
    *,
    is_graded: bool = True,
  ) -> Group:
    """Returns a group yet to be sampled, whose turns any tools, environment or agent will answer.

    With an environment or an agent it has no prompt yet, since each rollout gets its own.
    """
    group = (
      Group.start((), prefixes, script)
      if self.counterpart
      else self.opened(example, None, prefixes, script)
    )
    partner: Partner | None = None
    if self.agent:
      if len(script) or any(len(row.tokens) for row in group.rollouts):
        raise UserError("An agent writes its own prompts, so its rollouts can start from no hint.")
      partner = self.agent.partner(example, self._given.template_kwargs)
    elif self.environment or (self.config.tools and is_graded):
      partner = functools.partial(converse, self.for_example(example), example, is_graded)
    return dataclasses.replace(group, partner=partner, example=example, tokenizer=self.tokenizer)

  def opened(
    self,
    example: Example,
    opening: Message | None,
    prefixes: Sequence[Tokens | Rollout],
    script: Tokens,
  ) -> Group:
    """Returns a group whose prompt asks `opening`, or else the example's own question."""
    prompt = self._prompt(example, opening)
    group = Group.start(self._encode(prompt, is_first=True), prefixes, script)
    rows = [
      dataclasses.replace(x, prefill=prompt.prefill) if prompt.prefill else x
      for x in group.rollouts
    ]
    return dataclasses.replace(group, rollouts=tuple(rows), images=_by_key(prompt.images))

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
    if not (self._chat and self._has_tools):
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
    result = rollout.ending.result  # An agent's rollout has all its turns, and this for its text.
    turns = (*rollout.turns, Turn(self.last_turn(rollout))) if result is None else rollout.turns
    return Response(
      "\n".join(turn.text for turn in turns) if result is None else result,
      rollout.tokens[rollout.source != TokenSource.PROMPT],
      rollout.finish,
      turns,
      environment=rollout.environment,
      prefill=self._opening + rollout.prefill if result is None else "",
      special_tokens=self.tokenizer.special_tokens,
      ending=rollout.ending,
    )

  def _probe(self, example: Example | str) -> _Text:
    example, opening = Example(example) if isinstance(example, str) else example, None
    own = self.for_example(example)
    if self.environment:
      seconds = SamplingConfig().call_seconds
      (opening,) = threads.wait_for(openings(self.environment, [example], 1, seconds))
    return own._prompt(example, opening)

  def _prompt(self, example: Example, opening: Message | None) -> _Text:
    message, config = example.message() if opening is None else opening, self.config
    if not self._rendered_chat:
      text = config.fill(plain_text(message, self.tokenizer), example.history)
      if any(earlier.images for earlier in example.history):
        raise UserError(f"{example} has images in its earlier turns. Use the chat template.")
      return _Text(text + example.prefill, pictures_in(message), example.prefill)
    chat, prefill = config.chat(example, opening)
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


def _without_pixels(message: Message) -> Message:
  """Returns a message whose images are all alike, so that its text can be cached."""
  return tuple(part if isinstance(part, str) else _ANY_IMAGE for part in message)


def _by_key(message: Iterable[str | Picture]) -> dict[int, Picture]:
  return {image.key: image for image in pictures_in(message)}
