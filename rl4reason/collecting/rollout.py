"""Samples groups of responses to examples, and scores them with a reward."""

import dataclasses
import functools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from rl4reason.data.example import Example
from rl4reason.models.model import Model
from rl4reason.rewards.instructions import instruction_for
from rl4reason.rewards.protocol import AnyReward, hooks_of
from rl4reason.rewards.scoring import ScoredGroup, script_of, start_scoring
from rl4reason.rollouts.config import PromptConfig, SamplingConfig
from rl4reason.rollouts.groups import Group, Tokens
from rl4reason.rollouts.responses import Response
from rl4reason.runtime import settings
from rl4reason.runtime.defaults import is_auto
from rl4reason.runtime.errors import UserError
from rl4reason.sampling.agents import AgentFn, counterpart_of
from rl4reason.sampling.decoding.requests import Request
from rl4reason.sampling.environments import AnyEnvironment
from rl4reason.sampling.prompts import Prompter
from rl4reason.sampling.sampler import Finished, Sampler, requests_for
from rl4reason.workdirs.identity import check_hosts_agree


def rollout(
  model: Model,
  examples: Sequence[Example],
  *,
  n: int,
  key: jax.Array,
  sampling: SamplingConfig | None = None,
  prompt: PromptConfig | None = None,
  environment: AnyEnvironment | None = None,
  agent: AgentFn | None = None,
  prefixes: Sequence[Sequence[Tokens]] | None = None,
  reward: AnyReward | None = None,
) -> list[Group]:
  """Samples a group of responses to each example. With several hosts, all make the same call.

  Args:
    model: the policy.
    examples: the problems.
    n: the number of responses to each.
    key: a JAX random key. The same key gives the same samples.
    sampling: the temperature and the limits.
    prompt: how an example becomes a prompt.
    environment: answers the model's turns.
    agent: plays each rollout through OpenAI's client, in place of a prompt and an environment.
    prefixes: for each example, the token ids that each of its `n` responses must start with. One
      that ends in a stop token is a whole expert row, and nothing is sampled for it.
    reward: the one that will score the groups. If `prompt` has no instruction, the prompt then
      asks for this reward's answer format, as it does in `train`.

  Returns:
    A group for each example, in order.
  """
  check_request(examples, n)
  prefixes = [[()] * n] * len(examples) if prefixes is None else prefixes
  if len(prefixes) != len(examples) or any(len(row) != n for row in prefixes):
    raise UserError(f"prefixes must hold n={n} lists of token ids for each of the examples.")
  if any(isinstance(prefix, str) for row in prefixes for prefix in row):
    raise UserError("A prefix is a list of token ids. Encode text with model.tokenizer.encode.")
  prompt = prompt_for(model, prompt, reward, examples)
  prompter = Prompter(model.tokenizer, prompt, counterpart_of(environment, agent))
  rng = random.Random(str(jax.random.key_data(key)))
  starts = [
    prompter.start(example, row, script_of(reward, example, model.tokenizer, rng))
    for example, row in zip(examples, prefixes, strict=True)
  ]
  with sampler_for(sampling or SamplingConfig()).set_weights(model) as sampler:
    sampler.submit(agreed_requests(sampler, model, starts, round_key(key, 0, 0)))
    take = functools.partial(take_groups, sampler, prompter, model.version)
    by_number = {request.number: group for some in iter(take, []) for request, group in some}
  return [by_number[number] for number in range(len(starts))]


def score(reward: AnyReward, groups: Sequence[Group]) -> list[ScoredGroup]:
  """Scores each response of each group. With several hosts, each grades its share.

  Args:
    reward: a function of an example and a response, a `GroupReward`, or a list of those.
    groups: what `rollout` returned.

  Returns:
    The groups in the same order, each with its `rewards` [G].
  """
  if not all(isinstance(group, Group) and group.example for group in groups):
    raise UserError("score(reward, groups) needs the groups that `rollout` returns.")
  return begin_scores(reward, groups)()


def begin_scores(reward: AnyReward, groups: Sequence[Any]) -> Callable[[], list[ScoredGroup]]:
  """Starts what `score` does, and returns a function that waits for its result."""
  wait = start_scoring(reward, [(group.example, group.responses) for group in groups])
  return lambda: list(map(ScoredGroup, groups, wait()))


def scored_as_sampled(
  reward: AnyReward, take: Callable[[], list[Finished]], timing: Callable[[], Any]
) -> Iterator[list[tuple[Request, ScoredGroup]]]:
  """Yields a sampler's groups with their scores, until the caller submits no more.

  An asynchronous reward starts as each group finishes, but is awaited only when the queue is empty.
  So its calls overlap, and no choice depends on how soon one returned.

  Args:
    reward: scores the groups.
    take: returns the next finished groups, as `Sampler.take` does.
    timing: returns a context that surrounds the time spent on rewards.
  """
  waits, pending = hooks_of(reward).waits, list[Any]()

  def results() -> list[tuple[Request, ScoredGroup]]:
    with timing():
      found = [pair for requests, wait in pending for pair in zip(requests, wait(), strict=True)]
    pending.clear()
    return found

  while True:
    for finished in iter(take, []):
      requests, groups = zip(*finished, strict=True)
      with timing():
        pending.append((requests, begin_scores(reward, groups)))
      if not waits:
        yield results()
    if not pending:
      return
    yield results()


def agreed_requests(
  sampler: Sampler,
  model: Model,
  starts: Sequence[Group],
  key: jax.Array,
  first_number: int = 0,
  tag: Any = None,
) -> list[Request]:
  """Returns requests for groups, numbered from `first_number`, once all hosts agree on them."""
  given = [(x.example, x.prompt, [row.tokens for row in x.rollouts]) for x in starts]
  data = np.asarray(jax.random.key_data(key))
  check_hosts_agree([given, sampler.config, data], "examples or keys")
  return requests_for(model, starts, sampler.config, key, first_number, tag)


def take_groups(sampler: Sampler, prompter: Prompter, version: str | None) -> list[Finished]:
  """Returns the sampler's next finished groups, each with its responses decoded as text."""
  return [(x, stamped(group, sampler, prompter, version)) for x, group in sampler.take()]


def stamped(group: Group, sampler: Sampler, prompter: Prompter, version: str | None) -> Group:
  """Returns a finished group with its responses, its sampling settings and its weights' version."""
  return dataclasses.replace(
    prompter.with_responses(group), sampling=sampler.config, version=version
  )


def sampler_for(sampling: SamplingConfig) -> Sampler:
  """Returns a sampler with a checked copy of the user's settings."""
  settings.check(sampling, "sampling.")
  return Sampler(dataclasses.replace(sampling), for_training=True)


def round_key(key: jax.Array, draw: int, attempt: int) -> jax.Array:
  """Returns the key of a step's draw of examples, in a guide's attempt at them."""
  return jax.random.fold_in(jax.random.fold_in(key, draw), attempt)


def prompt_for(
  model: Model, prompt: PromptConfig | None, reward: AnyReward | None, examples: Sequence[Example]
) -> PromptConfig:
  """Returns a copy of `prompt` that asks for the reward's answer format, unless it chose not to.

  Without a `prompt`, a model that comes from a run gets the prompt that it was trained with.
  """
  filled = dataclasses.replace(prompt) if prompt else PromptConfig()
  if prompt is None:
    filled.inherit(model.trained_with)
  if is_auto(filled.instruction):
    filled.instruction = instruction_for(reward, filled, examples)
  return filled


def check_request(examples: Sequence[Example], n: int) -> None:
  """Refuses anything but a list of examples and a positive number of responses."""
  if not isinstance(examples, Sequence) or not all(isinstance(x, Example) for x in examples):
    raise UserError("examples must be a list of rl4reason.Example, as load_examples returns.")
  if not isinstance(n, int) or n < 1:
    raise UserError(f"n must be a whole number, at least 1, not {n!r}.")


def ungraded(example: Example, response: Response) -> float:
  """Stands in for the reward of SFT, which grades nothing."""
  return 0.0
