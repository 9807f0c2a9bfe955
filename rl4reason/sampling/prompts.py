"""Questions to token ids, and rollouts back to text. Nothing else tokenises a prompt."""

import functools
import os

import jinja2
import numpy as np

from rl4reason.models.tokenizer import Tokenizer
from rl4reason.runtime.errors import UserError
from rl4reason.sampling.responses import Response
from rl4reason.sampling.rollouts import Rollout
from rl4reason.sampling.templates import PromptConfig

_REMEMBERED = 8192  # Prompts. A chat template is slow beside a small model.


class Prompter:
  """Applies one `PromptConfig` with one tokenizer."""

  def __init__(self, tokenizer: Tokenizer, config: PromptConfig) -> None:
    self.tokenizer, self._config = tokenizer, config
    self._chat = config.template == "chat"
    if self._chat and not tokenizer.hf.chat_template:
      raise UserError(
        "The model has no chat template. Use the raw one: --template=raw to generate, "
        "--config.prompt.template=raw to train."
      )
    config.check()
    self._opening = (self._template_prefill() if self._chat else "") + config.prefill
    self.encode = functools.lru_cache(_REMEMBERED)(self._encode)

  def render(self, question: str) -> str:
    """The prompt as text."""
    config = self._config
    if not self._chat:
      return config.fill(question)
    turn = self._apply_chat([question + config.instruction], add_generation_prompt=True)
    return turn + config.prefill

  def _encode(self, question: str) -> np.ndarray:
    """The prompt as ids, with a start token exactly where the model expects one."""
    text, start = self.render(question), self.tokenizer.hf.bos_token
    written_out = self._chat or bool(start and text.startswith(start))
    return self.tokenizer.encode(text, add_special_tokens=not written_out)

  def answering(self, question: str, solution: str | None) -> str:
    """A worked solution as a response, without first lines that the prompt already ends with."""
    if not solution:
      return ""
    if (opening := self._opening.strip()) and solution.startswith(opening):
      return solution.removeprefix(opening).removeprefix(self._opening.partition(opening)[2])
    prompt, lines = self.render(question).rstrip(), solution.splitlines(keepends=True)
    # Only the template's own lines count: a question may end as its solution starts.
    if prompt.endswith(question.rstrip()) or lines[0].strip() not in prompt:
      return solution
    ends = range(len(lines), 0, -1)
    given = next((n for n in ends if prompt.endswith("".join(lines[:n]).rstrip())), 0)
    return "".join(lines[given:])

  def continuation(self, rollout: Rollout) -> str:
    """The text of a rollout, without its stop token."""
    stopped = rollout.finish == "stop_token"
    return self.tokenizer.decode(rollout.tokens[:-1] if stopped else rollout.tokens)

  def response(self, rollout: Rollout) -> Response:
    return Response(
      self._opening + self.continuation(rollout), rollout.tokens.copy(), rollout.finish
    )

  def _template_prefill(self) -> str:
    """What the chat template itself writes into the model's turn, such as "<think>"."""
    opened = self._apply_chat(["?"], add_generation_prompt=True)
    answered = self._apply_chat(["?", "!", "?"], add_generation_prompt=False)
    header = os.path.commonprefix([opened, answered])  # noqa: RUF071 (text, not paths)
    return opened[len(header) :] if answered[len(header) :].startswith("!") else ""

  def _apply_chat(self, turns: list[str], *, add_generation_prompt: bool) -> str:
    try:
      return self.tokenizer.hf.apply_chat_template(
        self._config.messages(*turns),
        tokenize=False,
        add_generation_prompt=add_generation_prompt,
        # Llama 3.2's template would print today's date, and a resumed run would see new prompts.
        date_string="26 Jul 2024",
      )
    except jinja2.TemplateError as error:
      raise UserError(f"The model's chat template refused the prompt: {error}") from None
