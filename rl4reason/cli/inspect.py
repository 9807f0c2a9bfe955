"""Prints a data set's examples as they are read, one JSON line each, and checks them.

  rl4reason inspect --data=math/train.parquet --where=level=3-5 --limit=3
  rl4reason inspect --config=mine.py --limit=3

The config's reward, or else `CorrectAnswer` or `UnitTests`, is tried on a sample of the rows.
With a config or a model, `prompt` is the exact text that the model will see. Otherwise it is the
list of messages that a chat template will be given.
"""

import collections
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import rl4reason
from rl4reason.cli.flags import (
  CONFIG_HELP,
  MODEL_HELP,
  config_from,
  data_flags,
  dataset_from,
  print_rows,
)
from rl4reason.cli.flags.kinds import Flag, Flags
from rl4reason.runtime.errors import UserError, abridge

if TYPE_CHECKING:
  from rl4reason.data.example import Example

_SHOWN = 5
_SAMPLE = 1000  # The default instruction is chosen from this many examples.

_log = logging.getLogger(__name__)


def flags() -> Flags:
  return {
    "data": Flag(
      "A file, a folder, tfds:NAME, hf:NAME or a built-in set (default: the config's data.train).",
      Sequence[str],
    ),
    "config": Flag(f"{CONFIG_HELP} Its prompt is applied."),
    "model-path": Flag(f"{MODEL_HELP} Only its tokenizer is read."),
    **data_flags(),
  }


def run(args: Any) -> None:
  from rl4reason.tasks.sources import stream_examples

  config = config_from(args)
  if config and not isinstance(config, rl4reason.Config):
    raise UserError("--config must be that of a language model.")
  examples: Iterator[Example]
  if args.data:
    examples = (x for path in args.data for x in stream_examples(dataset_from(args, path)))
  elif config and config.data.train is not None:
    examples = iter(rl4reason.load_examples(config.data.train)[: args.limit])
  else:
    raise UserError("Give --data, or a --config that has data.train.")
  if config and (config.algorithm.is_supervised or config.environment):
    examples = (example.from_first_turn() for example in examples)
  first = list(itertools.islice(examples, _SAMPLE))
  render = _renderer(config, args.model_path, first)
  sample: list[Example] = []
  print_rows(_rows(_sampled(itertools.chain(first, examples), sample), render))
  _check_reward(config, sample)


def _sampled(examples: Iterable["Example"], sample: list["Example"]) -> Iterator["Example"]:
  """Yields `examples`, and keeps in `sample` at least those that the self-check would take."""
  from rl4reason.rewards.self_check import sample_of

  for example in examples:
    sample.append(example)
    if len(sample) > _SAMPLE:
      sample[:] = sample_of(sample)
    yield example


def _check_reward(config: Any, sample: list["Example"]) -> None:
  """Logs the self-check of the config's reward, or without a config of the one that fits."""
  from rl4reason.rewards.self_check import check_reward
  from rl4reason.sandbox.programs import sandbox_obstacle

  if config:
    findings = check_reward(config.whole_reward, sample, config.data.check_reward)
  else:
    findings = check_reward(rl4reason.CorrectAnswer(), sample)
    if not findings.rows and not sandbox_obstacle():
      findings = check_reward(rl4reason.UnitTests(), sample)
  if findings.rows:
    _log.info("%s%s", findings, " Training would stop." * findings.are_many)


def _renderer(
  config: Any, model: str | None, examples: list["Example"]
) -> Callable[["Example"], Any]:
  """Returns the function that gives an example's prompt."""
  if not config and not model:
    return lambda example: example.chat()
  from rl4reason.models.loading import tokenizer_of
  from rl4reason.rewards.instructions import instruction_for
  from rl4reason.runtime.defaults import fill_unset
  from rl4reason.sampling.prompts import Prompter

  config = config or rl4reason.Config()
  config.model.path = model or config.model.path
  instruction = instruction_for(config.whole_reward, config.prompt, examples)
  fill_unset(config.prompt, ["instruction"], {"instruction": instruction})
  return Prompter(tokenizer_of(config.model), config.prompt, config.environment).render


def _rows(
  examples: Iterable["Example"], render: Callable[["Example"], Any]
) -> Iterator[dict[str, Any]]:
  """Yields each example as JSON, and then logs what a user should know of them all."""
  counts, seen, unused = collections.Counter[str](), set[str](), dict[str, None]()

  def note(example: "Example", fault: str) -> None:
    counts[fault] += 1
    if counts[fault] <= _SHOWN:
      _log.warning("%s has %s.", example, fault)

  total = 0
  for total, example in enumerate(examples, 1):  # noqa: B007 (it is logged after the loop)
    row = {"question": example.question, "answer": example.answer, "solution": example.solution}
    row |= example.details() | {"prompt": render(example)}
    if not example.answer:
      note(example, "an empty answer")
    elif example.solution:
      row["trace"] = verdict = _trace_verdict(example)
      if verdict == "wrong":
        note(example, "a trace that ends in another answer than its gold")
    if (fingerprint := example.fingerprint()) in seen:
      note(example, "a question that an earlier row has too")
    seen.add(fingerprint)
    unused |= {x: None for x in example.extra if x not in unused and not _is_used(x, example)}
    yield row
  _log.info("%d examples%s.", total, "".join(f", {n} with {fault}" for fault, n in counts.items()))
  if unused:
    _log.info(
      "These columns do not reach the prompt, but a reward can read them: %s.", abridge(unused, 100)
    )


def _is_used(column: str, example: "Example") -> bool:
  """Returns whether a field that the reader left in `extra` has reached the prompt after all."""
  value = example.extra[column]
  may_be_quoted = column.lower() in ("input", "table_title", "starter_code")
  is_quoted = may_be_quoted and str(value or "").strip() in example.question
  return is_quoted or (column == "system" and bool(example.history)) or value is None


def _trace_verdict(example: "Example") -> str:
  """Returns "right" or "wrong" for the answer that a trace states, or "unstated" if it has none."""
  from rl4reason.data.values import stated_answer

  stated = stated_answer(example.solution or "")
  response = rl4reason.Response(f"\\boxed{{{stated}}}" if stated else example.solution or "")
  if rl4reason.CorrectAnswer("boxed" if stated else "last-number")(example, response):
    return "right"
  return "wrong" if stated else "unstated"
