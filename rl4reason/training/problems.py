"""Loads a config's examples, and checks them against its reward and model before training."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping, Sequence

from rl4reason.data.example import Example, examples_digest
from rl4reason.models.model import Model
from rl4reason.runtime import hosts
from rl4reason.runtime.errors import UserError, abridge
from rl4reason.runtime.settings import digest
from rl4reason.sampling.prompts import Prompter
from rl4reason.tasks.sources import Source, load_examples, with_split
from rl4reason.training.config import LENIENT_TOKENS, Config
from rl4reason.training.guide import is_plain
from rl4reason.training.traces import worked

_log = logging.getLogger(__name__)
_SPLITS = {"data.train": "train", "data.eval": "test"}


@dataclasses.dataclass(frozen=True)
class Problems:
  train: dict[str, list[Example]]  # By stage.
  held_out: list[Example]

  @classmethod
  def read(cls, config: Config, stages: Mapping[str, Config]) -> "Problems":
    train = {name: _read(stage.data.train, "data.train") for name, stage in stages.items()}
    return cls(train, _read(config.data.eval, "data.eval")[: config.evaluation.problems])

  def system_message(self) -> str:
    """The one that all training rows have, as in LUFFY's Parquet files."""
    found = {x.extra.get("system") for examples in self.train.values() for x in examples}
    if len(found) > 1 or not isinstance(message := found.pop(), str):
      raise UserError(
        "data.use_system_message needs the same system message in every row of data.train. "
        "Set it to false, and give one with prompt.system."
      )
    return message

  def digest(self) -> str:
    return digest(list(map(examples_digest, [*self.train.values(), self.held_out])))

  def train_fingerprints(self) -> set[str]:
    return {example.fingerprint() for examples in self.train.values() for example in examples}

  def check_unchanged(self, earlier_digest: str) -> None:
    if self.digest() != earlier_digest:
      raise UserError(
        "The examples in data.train or data.eval have changed since this run began. "
        "Restore them, or choose another workdir."
      )

  def usable(self, config: Config, stages: Mapping[str, Config], model: Model) -> "Problems":
    """Leaves out, and reports, examples that the reward cannot grade or that are too long."""
    train = {
      name: _usable(self.train[name], "data.train", stage, model, stage.sampling.max_new_tokens)
      for name, stage in stages.items()
    }
    train = {name: _with_traces(train[name], stage, model) for name, stage in stages.items()}
    longer = LENIENT_TOKENS if config.evaluation.lenient_baseline and self.held_out else 1
    tokens = longer * config.sampling.max_new_tokens
    return Problems(train, _usable(self.held_out, "data.eval", config, model, tokens))


def _read(source: Source | None, key: str) -> list[Example]:
  """The examples of `source`; `key` names it in errors."""
  try:
    return [] if source is None else load_examples(with_split(source, _SPLITS[key]))
  except UserError as error:
    raise UserError(f"{key}: {error} (Set with --config.{key}=PATH.)") from None


def _usable(
  examples: Sequence[Example], key: str, config: Config, model: Model, new_tokens: int
) -> list[Example]:
  prompter = Prompter(model.tokenizer, config.prompt, config.environment)
  context = model.decoder.arch.context
  if new_tokens >= context:
    raise UserError(
      f"{new_tokens} new tokens leave no room in the model's context of {context}. "
      "Lower sampling.max_new_tokens."
    )
  limit = min(config.data.max_prompt_tokens, context - new_tokens)
  if can_grade := getattr(config.reward, "can_grade", None):
    examples = _keep(
      examples, hosts.spread(can_grade, examples), key, "an answer that the reward cannot grade"
    )
  prompts = list(map(prompter.encode, examples))
  unknown = model.tokenizer.hf.unk_token_id
  if garbled := [str(e) for e, ids in zip(examples, prompts, strict=True) if unknown in ids]:
    _log.warning(
      "%s: %d of %d prompts hold characters that the tokenizer lacks: %s.",
      *(key, len(garbled), len(examples), abridge(garbled, 2)),
    )
  fault = f"a prompt over {limit} tokens (data.max_prompt_tokens, or the model's context)"
  return _keep(examples, (len(ids) <= limit for ids in prompts), key, fault)


def _with_traces(examples: list[Example], config: Config, model: Model) -> list[Example]:
  """Drops traces that are too long. SFT leaves an example without one out; a guide does not."""
  if is_plain(config.guide):
    return examples
  prompter = Prompter(model.tokenizer, config.prompt, config.environment)
  most = config.data.max_trace_tokens

  def fits(example: Example) -> bool:
    trace, room = worked(example, prompter), model.decoder.arch.context - 1
    length = len(trace.ends) if trace else 0
    return 0 < length <= min(most, room - len(prompter.encode(example)))

  passed = list(map(fits, examples))
  fault = (
    f"no worked solution (see solution_field), or one over {most} tokens (data.max_trace_tokens) "
    "or the model's context"
  )
  if config.method == "sft":
    return _keep(examples, passed, "data.train", fault)
  _keep(examples, passed, "data.train", fault, "They get plain RL.")
  verdicts = zip(examples, passed, strict=True)
  return [x if ok else dataclasses.replace(x, solution=None) for x, ok in verdicts]


def _keep(
  examples: Sequence[Example],
  passed: Iterable[bool],
  key: str,
  fault: str,
  fate: str = "They are left out.",
) -> list[Example]:
  verdicts = list(zip(examples, passed, strict=True))
  if faulty := [str(example) for example, ok in verdicts if not ok]:
    message = (
      f"{key}: {len(faulty)} of {len(examples)} examples have {fault}: {abridge(faulty, 2)}."
    )
    if len(faulty) == len(examples):
      raise UserError(message)
    _log.warning("%s %s", message, fate)
  return [example for example, ok in verdicts if ok]
