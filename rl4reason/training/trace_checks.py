"""Grades a stage's expert traces before training, so that none teaches what the reward punishes."""

import functools
from collections.abc import Sequence

from rl4reason.collecting.traces import tokenize_trace
from rl4reason.data.example import Example
from rl4reason.models.model import Model
from rl4reason.rewards.answers import CorrectAnswer, verifier_in
from rl4reason.rewards.protocol import AnyReward, hooks_of
from rl4reason.rewards.scoring import score_group
from rl4reason.rollouts.responses import Response
from rl4reason.runtime import hosts
from rl4reason.runtime.errors import UserError
from rl4reason.sampling.prompts import Prompter
from rl4reason.sampling.sampler import close_finished_rows
from rl4reason.training.config import Config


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
  if config.method != "sft" and config.guide.imitation():
    prompter = Prompter(model.tokenizer, config.prompt, config.environment)
    return hosts.spread(functools.partial(_earns_reward, prompter, reward), examples)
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


def _earns_reward(prompter: Prompter, reward: AnyReward, example: Example) -> bool:
  trace = tokenize_trace(example, prompter)
  assert trace
  group = close_finished_rows(prompter.start(example, [trace.rollout]), prompter.tokenizer)
  if hooks_of(reward).compares_responses:  # It has no meaning for a row without its group.
    return True
  scores = score_group(reward, example, [prompter.response(group.rollouts[0])])
  return bool(scores.right[0] if scores.has_verdicts else scores.total[0] > 0)


def _states_no_wrong_answer(reward: CorrectAnswer, example: Example) -> bool:
  grade = reward(example, Response(example.solution or ""))
  return grade.status != "wrong" or not reward.can_grade(example)
