"""Loads a config's examples, and checks them against its reward and model before training."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from rl4reason.collecting.guide import is_plain
from rl4reason.collecting.traces import tokenize_trace
from rl4reason.data import version_1
from rl4reason.data.example import Example
from rl4reason.evaluation.during_training import LENIENT_TOKENS
from rl4reason.evaluation.stored import name_benchmarks
from rl4reason.models.model import Model
from rl4reason.rewards.answers import CorrectAnswer, verifier_in
from rl4reason.rewards.instructions import with_answer_format
from rl4reason.rewards.protocol import AnyReward, hooks_of, sorts_out_answers
from rl4reason.rewards.scoring import score_group
from rl4reason.rewards.self_check import Findings, check_reward
from rl4reason.rollouts.responses import Response
from rl4reason.runtime import hosts, threads
from rl4reason.runtime.errors import UserError, abridge
from rl4reason.runtime.user_code import UserCode
from rl4reason.sampling.conversation import replayed
from rl4reason.sampling.decoding.requests import closed
from rl4reason.sampling.prompts import Prompter
from rl4reason.tasks.sources import load_examples, load_held_out, with_split
from rl4reason.training.config import Config
from rl4reason.workdirs.identity import data_digest

SELF_CHECK_ADVICE = (
  "See how the rows are read with `rl4reason inspect`, and check answer_field and the reward's "
  "answer_format. To train all the same, set data.check_reward=none."
)

_log = logging.getLogger(__name__)


def traces_fit(examples: Sequence[Example], config: Config, model: Model) -> list[bool]:
  """Returns whether each example has a trace that is within the limit and the model's context."""
  prompter = Prompter(model.tokenizer, config.prompt, config.environment)

  def fits(example: Example) -> bool:
    trace, room = tokenize_trace(example, prompter), model.decoder.arch.context - 1
    room -= len(prompter.encode(example))
    return trace is not None and 0 < len(trace.ends) <= min(
      config.data.max_trace_tokens or room, room
    )

  return list(map(fits, examples))


def traces_pass(
  examples: Sequence[Example], config: Config, reward: AnyReward, model: Model
) -> list[bool]:
  """Returns whether `reward` accepts each example's trace.

  A trace that competes with sampled rows, as in LUFFY, must earn its reward, or its advantage would
  be negative. One that only gives hints, or is imitated by SFT, must not state a wrong answer.
  """
  if not config.algorithm.is_supervised and config.guide.imitation():
    prompter = Prompter(model.tokenizer, config.prompt, config.environment)
    return hosts.spread(functools.partial(_earns_reward, prompter, reward, config), examples)
  # The last number of a bare equation or a program is not meant as its answer.
  if not (verifier := verifier_in(reward)) or verifier.answer_format == "last-number":
    return [True] * len(examples)
  return hosts.spread(functools.partial(_states_no_wrong_answer, verifier), examples)


def check_teaches_format(examples: Sequence[Example], reward: AnyReward) -> None:
  """Refuses SFT whose held-out accuracy must be zero, since no trace has the graded format."""
  verifier = verifier_in(reward)
  if verifier and not any(verifier.extract(Response(x.solution or "")) for x in examples):
    form = verifier.answer_format
    raise UserError(
      f"No worked solution in data.train states its answer in the format '{form}', "
      "in which data.eval is graded. Set reward.answer_format to theirs, such as last-number."
    )


def _earns_reward(prompter: Prompter, reward: AnyReward, config: Config, example: Example) -> bool:
  trace = tokenize_trace(example, prompter)
  assert trace
  if hooks_of(reward).compares_responses:  # It has no meaning for a row without its group.
    return True
  prompter = prompter.for_example(example)
  (row,) = prompter.opened(example, None, [trace.rollout], ()).rollouts
  row = closed(row, prompter.tokenizer.stop_ids)
  if config.has_turns:
    row = threads.wait_for(replayed(prompter, example, row, config.sampling.call_seconds))
  scores = score_group(reward, example, [prompter.response(row)])
  return bool(scores.right[0] if scores.has_verdicts else scores.total[0] > 0)


def _states_no_wrong_answer(reward: CorrectAnswer, example: Example) -> bool:
  grade = reward(example, Response(example.solution or ""))
  return grade.status != "wrong" or not reward.can_grade(example)


@dataclasses.dataclass(frozen=True)
class Problems:
  """The training and held-out examples of a run."""

  train: dict[str, list[Example]]  # By stage.
  held_out: list[Example]
  # How many examples or traces were left out, by the reason, summed over the stages.
  left_out: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
  # The benchmark of each held-out question, by its fingerprint.
  benchmarks: dict[str, str] = dataclasses.field(default_factory=dict)
  ungradable: frozenset[str] = frozenset()  # The `_row_key` of each that the self-check has found.

  @classmethod
  def read(cls, config: Config, stages: Mapping[str, Config]) -> "Problems":
    """Loads each stage's training examples, and the held-out ones."""
    train, parts = {}, []
    with _naming("data.train"):
      for name, stage in stages.items():
        is_sft = stage.algorithm.is_supervised
        keeps = is_sft or sorts_out_answers(stage.reward)
        examples = load_examples(with_split(stage.data.train or (), "train"), keep_unanswered=keeps)
        if stage.data.transform:
          examples = _transformed(examples, stage.data.transform)
        train[name] = _from_first_turns(examples) if is_sft or stage.environment else examples
    if config.data.eval is not None:
      with _naming("data.eval"):
        keeps = sorts_out_answers(config.held_out_reward)
        parts = load_held_out(config.data.eval, config.evaluation.problems, keep_unanswered=keeps)
    held_out = [example for _, examples in parts for example in examples]
    held_out = _from_first_turns(held_out) if config.environment else held_out
    names = itertools.chain.from_iterable(name_benchmarks(parts))
    benchmarks = {x.fingerprint(): name for x, name in zip(held_out, names, strict=True)}
    return cls(train, held_out, benchmarks=benchmarks)

  def as_in_version_1(self, config: Config) -> "Problems":
    """Returns the examples that a run without `inputs` began with.

    It took the first held-out rows of any benchmark, and no row's history reached its prompts.
    """
    source, count = config.data.eval, config.evaluation.problems
    held_out = [] if source is None else load_examples(with_split(source, "test"))[:count]
    train = {name: list(map(version_1.as_seen, own)) for name, own in self.train.items()}
    return dataclasses.replace(self, train=train, held_out=list(map(version_1.as_seen, held_out)))

  def system_message(self) -> str:
    """Returns the system message that all training rows share, as in LUFFY's Parquet files."""
    found = {x.extra.get("system") for examples in self.train.values() for x in examples}
    if len(found) > 1 or not isinstance(message := found.pop(), str):
      raise UserError(
        "data.use_system_message needs the same system message in every row of data.train. "
        "Set it to false, and give one with prompt.system."
      )
    return message

  def digest(self) -> str:
    """Returns a digest of every field of every example, in order."""
    return data_digest([*self.train.values(), self.held_out])

  def version_1_digest(self) -> str:
    """Returns the digest that a checkpoint holds if its config.json has no `inputs`."""
    return version_1.data_digest([*self.train.values(), self.held_out])

  def train_fingerprints(self) -> set[str]:
    """Returns a digest of each training question, by which `eval` finds those it has seen."""
    return {example.fingerprint() for examples in self.train.values() for example in examples}

  def check_rewards(
    self, config: Config, stages: Mapping[str, Config]
  ) -> list[tuple[str, Findings]]:
    """Has each reward prove itself on the rows that it will grade, and names their key."""
    jobs = [("data.eval", config.held_out_reward, self.held_out, config)]
    jobs += [("data.train", x.reward, self.train[name], x) for name, x in stages.items()]
    found = [
      (key, check_reward(reward, rows, x.data.check_reward)) for key, reward, rows, x in jobs
    ]
    return [(key, findings) for key, findings in found if findings.rows]

  def proven(
    self, config: Config, stages: Mapping[str, Config], *, stops: bool = True
  ) -> "Problems":
    """Returns the problems with a note of those that the self-check has found ungradable.

    Raises:
      UserError: if `stops`, and a reward fails on many of the sampled rows.
    """

    def check() -> set[str]:
      digests = set()
      for key, findings in self.check_rewards(config, stages):
        if findings.are_many and stops:
          raise UserError(f"{key}: {findings} {SELF_CHECK_ADVICE}")
        if findings.failures:
          _log.warning("%s: %s", key, findings)
        digests |= {_row_key(x.example) for x in findings.failures if x.is_ungradable}
      return digests

    return dataclasses.replace(self, ungradable=frozenset(hosts.on_primary(check)))

  def usable(
    self, config: Config, stages: Mapping[str, Config], model: Model, *, keeps_overlap: bool = False
  ) -> "Problems":
    """Returns the examples that can be used, with the counts of those that cannot.

    Training loses the held-out questions, unless `keeps_overlap`. Both sets lose examples that the
    reward cannot grade or that are too long.
    """
    screen = _ExampleFilter(model, self.ungradable)
    longer = LENIENT_TOKENS if config.evaluation.lenient_baseline and self.held_out else 1
    graded = dataclasses.replace(config, reward=config.held_out_reward)
    held_out = screen.usable(self.held_out, "eval", graded, longer * config.sampling.max_new_tokens)
    train = {}
    for name, stage in stages.items():
      examples = screen.usable(self.train[name], "train", stage, stage.sampling.max_new_tokens)
      if not keeps_overlap:
        examples = screen.without_held_out(examples, held_out, stage)
      if not is_plain(stage.guide):
        # SFT grades nothing itself, so its traces answer to the reward that evaluates it.
        grader = graded if stage.algorithm.is_supervised else stage
        examples = screen.with_traces(examples, stage, grader)
      if stage.algorithm.is_supervised and held_out and len(stages) == 1:
        check_teaches_format(examples, graded.reward)
      train[name] = examples
    return Problems(train, held_out, screen.left_out, self.benchmarks)


def _row_key(example: Example) -> str:
  return f"{example.origin} {example.question} {example.answer}"


def _transformed(examples: list[Example], transform: Callable[[Example], Example]) -> list[Example]:
  with UserCode("data.transform"):
    results = list(map(transform, examples))
  for result in results:
    if not isinstance(result, Example):
      raise UserError(f"data.transform must return an Example, not {result!r:.60}.")
  return results


def _from_first_turns(examples: list[Example]) -> list[Example]:
  return [example.from_first_turn() if example.history else example for example in examples]


@contextlib.contextmanager
def _naming(key: str) -> Iterator[None]:
  try:
    yield
  except UserError as error:
    raise UserError(f"{key}: {error} (Set with --config.{key}=PATH.)") from None


class _ExampleFilter:
  """Leaves examples out, and logs and counts each reason. It refuses to leave out all of them."""

  def __init__(self, model: Model, ungradable: frozenset[str]) -> None:
    self._model, self._ungradable = model, ungradable
    self.left_out = collections.Counter[str]()

  def usable(
    self, examples: Sequence[Example], split: str, config: Config, new_tokens: int
  ) -> list[Example]:
    tokenizer, context = self._model.tokenizer, self._model.decoder.arch.context
    prompter = Prompter(tokenizer, config.prompt, config.environment)
    if new_tokens >= context:
      raise UserError(
        f"{new_tokens} new tokens leave no room in the model's context of {context}. "
        "Lower sampling.max_new_tokens."
      )
    hooks = hooks_of(config.reward)
    # Held-out rows are few, and one that is graded wrongly spoils a published figure.
    if can_grade := hooks.can_grade if split == "eval" else hooks.may_grade:
      passed = hosts.spread(can_grade, examples)
      if self._ungradable:
        pairs = zip(examples, passed, strict=True)
        passed = [ok and _row_key(x) not in self._ungradable for x, ok in pairs]
      fault, fix = "an answer that the reward cannot grade", ""
      if hooks.why_ungradable and not all(passed):
        cause = hooks.why_ungradable(examples[passed.index(False)]) or fault
        fault = f"nothing that the reward can grade by (of the first: {cause})"
      elif hooks.needs_answer and not any(x.answer for x in examples):
        fix = " Name the answers' field with answer_field."
      examples = self._keep(examples, passed, f"{split}_ungradable", fault, fix=fix)
    prompts, unknown = prompter.encode_all(examples, config.sampling), tokenizer.hf.unk_token_id
    if garbled := [str(e) for e, ids in zip(examples, prompts, strict=True) if unknown in ids]:
      _log.warning(
        "data.%s: %d of %d prompts hold characters that the tokenizer lacks: %s.",
        *(split, len(garbled), len(examples), abridge(garbled, 2)),
      )
    limit = min(config.data.max_prompt_tokens, context - new_tokens)
    fault = f"a prompt over {limit} tokens (data.max_prompt_tokens, or the model's context)"
    return self._keep(examples, (len(ids) <= limit for ids in prompts), f"{split}_too_long", fault)

  def without_held_out(
    self, examples: Sequence[Example], held_out: Sequence[Example], config: Config
  ) -> list[Example]:
    def key(example: Example) -> str:
      # An environment may pose the problem from a row's other fields, under one fixed question.
      rest = data_digest([example.answer, example.extra]) if config.counterpart else ""
      return example.fingerprint() + rest

    taken = set(map(key, held_out))
    passed = (not taken or key(example) not in taken for example in examples)
    fix = " Give data.eval other questions, or fewer with evaluation.problems, or set it to none."
    fault = "a question that is also in data.eval"
    return self._keep(examples, passed, "train_also_in_eval", fault, fix=fix)

  def with_traces(self, examples: list[Example], config: Config, grader: Config) -> list[Example]:
    """Drops unusable traces. SFT leaves an example without one out; a guide gives it plain RL."""
    examples = [with_answer_format(example, grader.reward) for example in examples]
    fate = "They are left out." if config.algorithm.is_supervised else "They get plain RL."
    fault = (
      "no worked solution (see solution_field), or one that is longer than data.max_trace_tokens "
      "or the model's context"
    )
    passed = traces_fit(examples, config, self._model)
    good = self._keep(examples, passed, "train_trace_missing_or_too_long", fault, fate)
    passed = traces_pass(good, config, grader.reward, self._model)
    fault = "a worked solution that the reward does not count as right"
    fix = " Check that reward.answer_format matches the way that they end."
    good = self._keep(good, passed, "train_trace_wrong", fault, fate, fix)
    if config.algorithm.is_supervised:
      return good
    kept = set(map(id, good))
    return [x if id(x) in kept else dataclasses.replace(x, solution=None) for x in examples]

  def _keep(
    self,
    examples: Sequence[Example],
    passed: Iterable[bool],
    reason: str,
    fault: str,
    fate: str = "They are left out.",
    fix: str = "",
  ) -> list[Example]:
    """Returns the examples that passed. `reason` starts with the split that they belong to."""
    verdicts = list(zip(examples, passed, strict=True))
    if faulty := [str(example) for example, ok in verdicts if not ok]:
      key, share = f"data.{reason.partition('_')[0]}", f"{len(faulty)} of {len(examples)}"
      message = f"{key}: {share} examples have {fault}: {abridge(faulty, 2)}."
      if len(faulty) == len(examples):
        raise UserError(message + fix)
      _log.warning("%s %s", message, fate)
      self.left_out[reason] += len(faulty)
    return [example for example, ok in verdicts if ok]
