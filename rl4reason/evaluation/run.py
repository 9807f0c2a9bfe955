"""An evaluation: sample, store each problem's responses as they come, then grade them."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import field
from typing import Any, Literal

from rl4reason.consistency.analysis import AnswerRule
from rl4reason.data import version_1
from rl4reason.data.example import Example
from rl4reason.evaluation.comparable import (
  DRAW_KEYS,
  Protocol,
  protocol_at,
  protocol_of,
  trained_by,
)
from rl4reason.evaluation.more_samples import extend_responses
from rl4reason.evaluation.regrade import check_alike, check_comparison, evaluate_stored
from rl4reason.evaluation.resume import Inputs, claim_evaluation, store_rows
from rl4reason.evaluation.scoring import with_responses
from rl4reason.evaluation.stored import Generations, name_benchmarks
from rl4reason.rewards.answers import CorrectAnswer
from rl4reason.rewards.environment import with_environment_reward
from rl4reason.rewards.instructions import instruction_for
from rl4reason.rewards.protocol import AnyReward, hooks_of, parts_of, sorts_out_answers
from rl4reason.rollouts.config import SPEED_KEYS, PromptConfig, SamplingConfig, evaluation_sampling
from rl4reason.rollouts.responses import Response
from rl4reason.runtime import settings
from rl4reason.runtime.defaults import fill_from_stored, fill_unset, is_auto
from rl4reason.runtime.errors import UserError, abridge
from rl4reason.runtime.files import PathLike, write_json
from rl4reason.runtime.settings import Count, Seed
from rl4reason.sampling.agents import AgentFn, counterpart_of
from rl4reason.sampling.connection import ServerConfig
from rl4reason.sampling.environments import AnyEnvironment
from rl4reason.sampling.generator import Generator, make_generators
from rl4reason.tasks.sources import Source, load_benchmarks, load_examples, with_split
from rl4reason.workdirs.identity import code_digests
from rl4reason.workdirs.kinds import EvalWorkdir, TrainWorkdir
from rl4reason.workdirs.trained_with import REWARD_KEYS, trained_with

# These leave the stored responses valid.
_MAY_CHANGE = (
  "reward*",
  "server.*",
  *(f"sampling.{key}" for key in SPEED_KEYS),
  "train_data*",
  "model",
  "datasets*",
  "out_of_domain*",
  "answer_rule",
  "allow_edits",
)
_NOT_IN_THE_NAME = ("reward", "server", "train_data", "answer_rule", "allow_edits", "trained_by")
_KEPT_KEYS = ("prompt.template", "prompt.instruction", "prompt.prefill", "sampling.max_new_tokens")

_log = logging.getLogger(__name__)


@dataclasses.dataclass(slots=True)
class EvalConfig:
  """An evaluation, as `evaluate` runs it."""

  model: PathLike  # A hub name, a folder or a workdir; with a server, the name that it serves.
  datasets: Sequence[Source]  # Each is a benchmark, or holds several.
  _: dataclasses.KW_ONLY
  out_of_domain: Sequence[Source] = ()  # Further benchmarks, averaged apart.
  k: Count = 1  # Samples a problem.
  seed: Seed = 0
  checkpoint: int | str = "latest"  # Of a workdir: "latest", "best", a step or a stage's name.
  dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
  quantise: Literal["int8", "nf4"] | None = None  # Stores the layers' matrices in 8 or 4 bits.
  image_tokens: Count | None = None  # The most for an image.
  train_data: Source | None = None  # Checked for the questions. A workdir knows its own.
  reward: AnyReward = field(default_factory=CorrectAnswer)
  environment: AnyEnvironment | None = None  # Answers a local model's turns.
  agent: AgentFn | None = None  # Plays each rollout of a local model through OpenAI's client.
  answer_rule: AnswerRule | None = None  # Also score the answer that this picks among all samples.
  prompt: PromptConfig = field(default_factory=PromptConfig)
  sampling: SamplingConfig = field(default_factory=evaluation_sampling)
  server: ServerConfig = field(default_factory=ServerConfig)
  allow_edits: Sequence[Literal["server"]] = ()  # Lets a workdir go on with a server that moved.


def evaluate(
  config: EvalConfig,
  workdir: PathLike | None = None,
  *,
  against: Sequence[PathLike] = (),
  plot: PathLike | None = None,
  pair_unlike: bool = False,
) -> dict[str, Any]:
  """Runs an evaluation, or resumes it, and returns what it writes to results.json.

  The default workdir is named for the settings, the weights and the problems, so the same call
  finds it again. A model from a training run is prompted and graded as it was trained by default.
  With `against`, it is instead measured as the first of those runs was. A difference from any of
  them that remains is refused, unless `pair_unlike`.
  """
  settings.check(config)
  config = dataclasses.replace(
    config, reward=with_environment_reward(config.reward, config.environment)
  )
  check_comparison(_verifier(config), against, plot)
  if counterpart_of(config.environment, config.agent) and config.server.url:
    raise UserError(
      "An environment or agent needs our own sampler. Give the model's path, and no server."
    )
  if config.answer_rule and not isinstance(config.reward, CorrectAnswer):
    raise UserError("An answer rule compares final answers, so it needs the reward CorrectAnswer.")
  if config.k > 1 and config.sampling.temperature == 0:
    _log.warning("At temperature 0 all %d samples of a problem are the same.", config.k)
  problems = problems_of(config)
  if workdir and "weights" in EvalWorkdir(workdir).stored_config():
    problems = [dataclasses.replace(x, example=version_1.as_seen(x.example)) for x in problems]
  examples = [problem.example for problem in problems]
  config = resolve(config, examples, workdir, protocol_at(against[0]) if against else {})
  for baseline in () if pair_unlike else against:
    check_alike(_protocol(config), _verifier(config), baseline, pair_unlike)
  hooks, verifier = hooks_of(config.reward), _verifier(config)
  if hooks.can_grade and not any(map(hooks.can_grade, examples)):
    how = f"in the format '{hooks.answer_format}'" if hooks.answer_format else "by this reward"
    first = f"{examples[0].answer!r:.60}, of {examples[0]}"
    raise UserError(f"No gold answer can be graded {how}; the first is {first}.")
  trained_on = _count_trained_on(config, examples)

  generator = functools.cache(lambda: generators_of(config)(""))

  def sampled(start: int, end: int | None = None, skip: int = 0) -> Iterator[list[Response]]:
    return generator().generate(examples[:end], config.k, config.seed, start, skip)

  more: dict[str, Any] = {"kind": "eval"}
  more |= {} if config.server.url else {"trained_by": trained_by(config.model)}
  with stored_responses(config, problems, more, sampled, workdir) as folder:
    if config.k > 1:
      extend_responses(folder, problems, config.k, config.reward, sampled)
    # The format is settled by now, and the stored config must not override it.
    chosen = dataclasses.replace(verifier, answer_format=str(verifier.answer_format))
    chosen = chosen if verifier is config.reward else verifier
    picture = plot or folder.pass_plot
    results = evaluate_stored(
      folder.path,
      chosen,
      against=against,
      plot=picture,
      answer_rule=config.answer_rule,
      pair_unlike=pair_unlike,
    )
    if results.get("no_answer") == 1 and is_auto(verifier.answer_format) and _training_of(config):
      raise UserError(
        f"No response holds a boxed answer, and the reward that trained {config.model} names no "
        "format. Give --answer-format. The responses are stored, and are graded again."
      )
    results |= {} if trained_on is None else {"problems_trained_on": trained_on}
    results["workdir"] = os.fspath(folder.path)
    write_json(folder.results, results)
  return results


def resolve(
  config: EvalConfig,
  examples: Sequence[Example],
  workdir: PathLike | None,
  baseline: Protocol | None = None,
) -> EvalConfig:
  """Returns a copy of `config` with the keys that nobody chose filled in.

  They come from the evaluation that `workdir` already holds, or else from a `baseline`'s
  protocol, or else from the model's training.
  Failing those, the prompt asks for the answer format.
  """
  config, trained = settings.copy_sections(config), _training_of(config)
  if workdir:
    fill_from_stored(config, _KEPT_KEYS, EvalWorkdir(workdir).stored_config())
  if baseline:
    trained = {key: x for key, x in baseline.items() if x is not None}
    fill_unset(config, [*DRAW_KEYS, "image_tokens"], trained)
  if isinstance(config.reward, CorrectAnswer) and is_auto(config.reward.answer_format):
    fill_unset(config, REWARD_KEYS, trained)
  # The run's instruction asks for the run's format, so it does not go with another.
  same_format = trained.get(REWARD_KEYS[0]) in (None, hooks_of(config.reward).answer_format)
  config.prompt.inherit({k: x for k, x in trained.items() if same_format or "instruction" not in k})
  fill_unset(config, ["sampling.max_new_tokens"], trained)
  config.sampling.stop = config.sampling.stop or trained.get("sampling.stop", ())
  if is_auto(config.prompt.instruction):
    config.prompt.instruction = instruction_for(config.reward, config.prompt, examples)
  config.prompt.check()
  return config


def _described(config: EvalConfig) -> dict[str, Any]:
  described = settings.describe(config)
  if is_auto(config.sampling.max_new_tokens):  # It grows, so it is not the limit that it starts at.
    described["sampling"]["max_new_tokens"] = None
  return described


def _protocol(config: EvalConfig) -> Protocol:
  return protocol_of(_described(config) | {"kind": "eval"})


def _verifier(config: EvalConfig) -> CorrectAnswer:
  """Returns the config's reward if it grades stored text, or one that takes the stored scores."""
  return config.reward if isinstance(config.reward, CorrectAnswer) else CorrectAnswer()


def _user_code(config: EvalConfig) -> dict[str, Any]:
  """Returns the code that the stored rows depend on, by the name of its key."""
  reward = [] if isinstance(config.reward, CorrectAnswer) else parts_of(config.reward)
  parts = {
    "reward": reward,
    "environment": config.environment,
    "agent": config.agent,
    "tools": list(config.prompt.tools),
  }
  return {name: part for name, part in parts.items() if part}


def _training_of(config: EvalConfig) -> dict[str, Any]:
  return {} if config.server.url else trained_with(config.model)


@contextlib.contextmanager
def stored_responses(
  config: EvalConfig,
  problems: Sequence[Generations],
  more: dict[str, Any],
  sampled: Callable[[int], Iterator[list[Response]]],
  workdir: PathLike | None,
) -> Iterator[EvalWorkdir]:
  """Holds a workdir, once it has what `sampled` gives from the first missing problem on.

  `more` has its `kind`, and any settings beside those of `config`.
  """
  described = _described(config) | more | {"problems": len(problems)}
  examples, server = [x.example for x in problems], config.server if config.server.url else None
  described |= {"is_scored": True} if "reward" in _user_code(config) else {}
  raises_k = more["kind"] == "eval" and _raises_k(config, workdir)
  with (
    code_digests(_user_code(config)) as code,
    claim_evaluation(
      EvalWorkdir,
      workdir,
      described,
      Inputs(examples, config.model, config.checkpoint, server, code),
      not_in_name=_NOT_IN_THE_NAME,
      may_change=[*_MAY_CHANGE, *["k"] * raises_k],
      allow_edits=config.allow_edits,
    ) as (folder, described),
  ):
    if raises_k:  # Only k changes, since a new way of grading must not outlast this call.
      folder.write_config(folder.stored_config() | {"k": config.k})

    def rows_from(start: int) -> Iterator[dict[str, Any]]:
      return (x.as_row() for x in with_responses(problems[start:], sampled(start), config.reward))

    store_rows(folder.responses, len(problems), rows_from, folder, described)
    yield folder


def _raises_k(config: EvalConfig, workdir: PathLike | None) -> bool:
  """Returns whether `workdir` holds fewer responses to each problem than `config` asks for."""
  stored = EvalWorkdir(workdir).stored_config().get("k", config.k) if workdir else config.k
  if stored > config.k:
    raise UserError(
      f"{workdir} holds a run with k={stored}, which can be raised but not lowered. For "
      f"pass@{config.k} of its responses, run: rl4reason eval --responses={workdir} --k={config.k}"
    )
  if stored < config.k and hooks_of(config.reward).compares_responses:
    raise UserError(
      "A GroupReward scores all of a problem's responses together, so k cannot be raised. "
      "Choose another workdir."
    )
  return stored < config.k


def problems_of(config: EvalConfig) -> list[Generations]:
  """Returns the config's problems, each with the name of its benchmark and no responses yet."""
  sources = [*config.datasets, *config.out_of_domain]
  if not sources:
    raise UserError("There is no data set to evaluate on.")
  keeps = sorts_out_answers(config.reward)
  parts = [(source, load_benchmarks(source, keep_unanswered=keeps)) for source in sources]
  problems: list[Generations] = []
  for index, ((_, examples), names) in enumerate(zip(parts, name_benchmarks(parts), strict=True)):
    examples = [x.from_first_turn() for x in examples] if config.environment else examples
    for example, benchmark in zip(examples, names, strict=True):
      problems.append(Generations(example, (), benchmark, index >= len(config.datasets)))
  return problems


def generators_of(config: EvalConfig) -> Callable[[str], Generator]:
  """Makes generators of one model, whose responses each start with a given text."""
  return make_generators(
    config.model, config.server, config.prompt, config.sampling,
    counterpart_of(config.environment, config.agent),
    dtype=config.dtype, checkpoint=config.checkpoint, image_tokens=config.image_tokens,
    quantise=config.quantise,
  )  # fmt: skip


def _count_trained_on(config: EvalConfig, examples: Sequence[Example]) -> int | None:
  """Returns how many of the questions occur in the training set, or None if that is unknown."""
  if config.train_data is not None:
    known = {x.fingerprint() for x in load_examples(with_split(config.train_data, "train"))}
  elif not config.server.url and (record := TrainWorkdir(config.model).train_questions).is_file():
    known = set(record.read_text().split())
  else:
    return None
  if seen := [str(example) for example in examples if example.fingerprint() in known]:
    _log.warning(
      "%d of %d evaluation questions also occur in the training set: %s.",
      *(len(seen), len(examples), abridge(seen, 2)),
    )
  return len(seen)
