import dataclasses

import pytest
import tokenizers

from rl4reason import UserError
from rl4reason.models.scratch import ScratchConfig
from rl4reason.models.tokenizer import scratch_tokenizer
from rl4reason.rollouts.config import PromptConfig
from rl4reason.rollouts.groups import Rollout, TokenSource
from rl4reason.sampling.prompts import Prompter


@pytest.fixture
def tokenizer():
  """Like Llama's, it adds a start token, and its chat template writes one too."""
  result = scratch_tokenizer(ScratchConfig().alphabet)
  result.hf.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
    single="<s> $A", special_tokens=[("<s>", result.hf.bos_token_id)]
  )
  return result


@pytest.mark.parametrize(
  ("config", "expected"),
  [
    (PromptConfig(), "<s><q>1+1<a>"),
    (PromptConfig(system="S", instruction=" Go.", prefill="So"), "<s>S<q>1+1 Go.<a>So"),
    (PromptConfig("raw"), "<s>1+1"),
    (PromptConfig("<s>Q: {question} \\boxed{}"), "<s>Q: 1+1 \\boxed{}"),
  ],
)
def test_a_prompt_has_exactly_one_start_token(tokenizer, config, expected):
  assert tokenizer.decode(Prompter(tokenizer, config).encode("1+1")) == expected


def test_the_whole_turn_is_graded(tokenizer):
  template = tokenizer.hf.chat_template
  tokenizer.hf.chat_template = template + "{% if add_generation_prompt %}<think>{% endif %}"
  sampled = Rollout.given(tokenizer.encode("own</think></s>"), TokenSource.POLICY)
  row = Rollout.given(tokenizer.encode("hint ")).then(
    dataclasses.replace(sampled, finish="stop_token")
  )
  prompter = Prompter(tokenizer, PromptConfig(prefill="Well, "))
  assert prompter.render("?").endswith("<a><think>Well, ")
  assert prompter.response(row).text == "<think>Well, hint own</think>"


@pytest.mark.parametrize(
  ("template", "config", "message"),
  [
    (None, PromptConfig(), "no chat template"),
    ("{{ raise_exception('no system role') }}", PromptConfig(system="S"), "no system role"),
    ("x", PromptConfig("chatml"), "chat, math, raw or text with"),
    ("x", PromptConfig("raw", system="S"), "needs the chat template"),
  ],
)
def test_bad_templates_are_refused(tokenizer, template, config, message):
  tokenizer.hf.chat_template = template
  with pytest.raises(UserError, match=message):
    Prompter(tokenizer, config)
