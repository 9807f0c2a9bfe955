"""An evaluation: sample, store each problem's responses as they come, then grade them."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import field
from typing import Any, Literal

from rl4reason.data.dataset import Dataset
from rl4reason.data.example import Example, examples_digest, warn_of_overlap
from rl4reason.evaluation.regrade import check_comparison, distinct_names, evaluate_stored
from rl4reason.evaluation.stored import Generations
from rl4reason.evaluation.weights_mark import weights_mark
from rl4reason.rewards.answers import CorrectAnswer
from rl4reason.rewards.consistency.analysis import AnswerRule
from rl4reason.runtime import settings
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import PathLike, write_json
from rl4reason.runtime.metrics import Log
from rl4reason.runtime.progress import progress_bar
from rl4reason.runtime.settings import Count, Seed
from rl4reason.runtime.workdir import Workdir
from rl4reason.sampling.generator import Generator, SamplingConfig
from rl4reason.sampling.responses import Response
from rl4reason.sampling.server import ServerConfig, ServerGenerator
from rl4reason.sampling.templates import PromptConfig
from rl4reason.tasks.sources import Source, load_examples, with_split

# These leave the stored responses valid.
_MAY_CHANGE = (
  "reward.*",
  "server.*",
  "sampling.max_rows",
  "train_data*",
  "model",
  "datasets*",
  "out_of_domain*",
  "answer_rule",
)
_NOT_IN_THE_NAME = ("reward", "server", "train_data", "answer_rule")

_log = logging.getLogger(__name__)


@dataclasses.dataclass(slots=True)
class EvalConfig:
  model: PathLike  # A hub name, a folder or a workdir; with a server, the name that it serves.
  datasets: Sequence[PathLike | Dataset]  # Each is a benchmark, or holds several.
  _: dataclasses.KW_ONLY
  out_of_domain: Sequence[PathLike | Dataset] = ()  # Further benchmarks, averaged apart.
  k: Count = 1  # Samples a problem.
  seed: Seed = 0
  checkpoint: Literal["latest", "best"] = "latest"
  dtype: Literal["auto", "float32", "bfloat16"] = "auto"
  image_tokens: Count | None = None  # The most for an image.
  train_data: Source | None = None  # Checked for the questions. A workdir knows its own.
  reward: CorrectAnswer = field(default_factory=CorrectAnswer)
  answer_rule: AnswerRule | None = None  # Also score the answer that this picks among all samples.
  prompt: PromptConfig = field(default_factory=PromptConfig)
  sampling: SamplingConfig = field(default_factory=lambda: SamplingConfig(1024, 0.6, top_p=0.95))
  server: ServerConfig = field(default_factory=ServerConfig)


def evaluate(
  config: EvalConfig,
  workdir: PathLike | None = None,
  *,
  against: Sequence[PathLike] = (),
  plot: PathLike | None = None,
) -> dict[str, Any]:
  """Runs an evaluation, or resumes it, and returns what it writes to results.json.

  The default workdir is named for the settings, so the same call finds it again.
  """
  settings.check(config)
  config.prompt.check()
  check_comparison(config.reward, against, plot)
  if config.k > 1 and config.sampling.temperature == 0:
    _log.warning("At temperature 0 all %d samples of a problem are the same.", config.k)
  problems = problems_of(config)
  examples = [problem.example for problem in problems]
  if not any(map(config.reward.can_grade, examples)):
    raise UserError(
      f"No gold answer can be graded in the format '{config.reward.answer_format}'; the first is "
      f"{examples[0].answer!r:.60}, of {examples[0]}."
    )
  _warn_if_trained_on(config, examples)

  def sampled(start: int) -> Iterator[list[Response]]:
    return generators_of(config)("").generate(examples, config.k, config.seed, start)

  with stored_responses(config, problems, {"kind": "eval"}, sampled, workdir) as folder:
    picture = plot or folder.pass_plot
    results = evaluate_stored(
      folder.path, config.reward, against=against, plot=picture, answer_rule=config.answer_rule
    )
    results["workdir"] = os.fspath(folder.path)
    write_json(folder.results, results)
  return results


@contextlib.contextmanager
def stored_responses(
  config: EvalConfig,
  problems: Sequence[Generations],
  more: dict[str, Any],
  sampled: Callable[[int], Iterator[list[Response]]],
  workdir: PathLike | None,
) -> Iterator[Workdir]:
  """Holds a workdir, once it has what `sampled` gives from the first missing problem on.

  `more` has its `kind`, and any settings beside those of `config`.
  """
  # What was sampled from, and on, is known by content: files may move, or change in place.
  served = config.server.url and f"{config.model} on a server"
  described = settings.describe(config) | more
  described["weights"] = served or weights_mark(config.model, config.checkpoint)
  described["examples"] = examples_digest(problem.example for problem in problems)
  described["problems"] = len(problems)
  folder = Workdir(workdir) if workdir else Workdir.named_for(described, _NOT_IN_THE_NAME)
  with folder.claim(described, _MAY_CHANGE):
    log = Log(folder.responses)
    if (done := log.count) < len(problems):
      stream = sampled(done)
      _log.info("Storing responses in %s.", folder.responses)
      with progress_bar(done, len(problems), "problem") as advance:
        for index, responses in enumerate(stream, done):
          if index == done:  # Only settings that have given a response bind the workdir.
            folder.write_config(described)
          folder.check_held()
          log.write(dataclasses.replace(problems[index], responses=responses).as_row())
          advance({})
      log.close()
    yield folder


def problems_of(config: EvalConfig) -> list[Generations]:
  """A file whose rows name several values of `data_source` holds that many benchmarks."""
  sources = [*config.datasets, *config.out_of_domain]
  if not sources:
    raise UserError("There is no data set to evaluate on.")
  names = distinct_names([x.path if isinstance(x, Dataset) else x for x in sources])
  problems: list[Generations] = []
  for index, (source, name) in enumerate(zip(sources, names, strict=True)):
    examples = load_examples(with_split(source, "test"))
    taken = {problem.benchmark for problem in problems}
    parts = [str(example.extra.get("data_source", name)) for example in examples]
    is_mixed = len(set(parts)) > 1
    for example, part in zip(examples, parts, strict=True):
      benchmark = part if is_mixed else name
      benchmark += f" ({index + 1})" if benchmark in taken else ""
      problems.append(Generations(example, (), benchmark, index >= len(config.datasets)))
  return problems


def generators_of(config: EvalConfig) -> Callable[[str], Generator]:
  """Makes generators of one model, whose responses each start with a given text."""

  def prompt(start: str) -> PromptConfig:
    return dataclasses.replace(config.prompt, prefill=start or config.prompt.prefill)

  if config.server.url:
    name = os.fspath(config.model)
    return lambda start: ServerGenerator(config.server, name, prompt(start), config.sampling)
  # A server's client needs no JAX.
  from rl4reason.models.loading import load_model
  from rl4reason.sampling.local import LocalGenerator

  model = load_model(
    config.model, dtype=config.dtype, checkpoint=config.checkpoint, image_tokens=config.image_tokens
  )
  return lambda start: LocalGenerator(model, prompt(start), config.sampling)


def _warn_if_trained_on(config: EvalConfig, examples: Sequence[Example]) -> None:
  if config.train_data is not None:
    seen = {
      example.fingerprint() for example in load_examples(with_split(config.train_data, "train"))
    }
  elif not config.server.url and (record := Workdir(config.model).train_questions).is_file():
    seen = set(record.read_text().split())
  else:
    return
  warn_of_overlap(examples, seen)
