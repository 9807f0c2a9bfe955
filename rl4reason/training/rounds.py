"""The parts of a round of sampling that RL and evolution strategies share."""

import collections
import dataclasses
from collections.abc import Sequence

from rl4reason.models.model import Model
from rl4reason.rewards.extraction import marker_of
from rl4reason.rewards.protocol import AnyReward
from rl4reason.rewards.scoring import script_of
from rl4reason.rollouts.groups import Group
from rl4reason.rollouts.sampling_config import SamplingConfig
from rl4reason.runtime.errors import TaskError
from rl4reason.runtime.user_code import UserCode
from rl4reason.sampling.batch import Sampled
from rl4reason.sampling.prompts import Prompter
from rl4reason.training.guide import Guide, Proposal, is_plain
from rl4reason.training.step_metrics import describe_hints
from rl4reason.training.stream import ExampleStream


class Proposer:
  """Draws examples from a stream, lets a guide change them, and tokenises what it proposes."""

  def __init__(
    self,
    model: Model,
    stream: ExampleStream,
    prompter: Prompter,
    sampling: SamplingConfig,
    reward: AnyReward,
    guide: Guide,
    n: int,
  ) -> None:
    room = model.decoder.arch.context - sampling.max_new_tokens
    self.prompter, self._traces = stream.tokenized(prompter, room, marker_of(reward))
    self._stream, self._reward, self._guide, self._n = stream, reward, guide, n

  def propose(self, count: int, step: int) -> list[Proposal]:
    """Returns the guide's first proposals for the next `count` examples."""
    traces = None if is_plain(self._guide) else self._traces
    unguided = self._stream.propose(count, self._n, traces)
    with UserCode("guide"):
      proposals = self._guide.propose(unguided, self.prompter.tokenizer, step)
    if not proposals:
      raise TaskError("The guide's propose() returned no proposals.")
    return proposals

  def start(self, proposal: Proposal) -> Group:
    """Returns the group that the sampler continues: the prompt's tokens and each row's prefix."""
    if len(proposal.prefixes) != self._n:
      raise TaskError(f"A guide must give each group {self._n} prefixes.")
    example, trace, prefixes = proposal.example, proposal.trace, proposal.prefixes
    rows = [trace.row(prefix) for prefix in prefixes] if trace else prefixes
    script = script_of(self._reward, example, self.prompter.tokenizer, proposal.rng)
    asked = dataclasses.replace(example, question=proposal.question)
    # The reward sees the example as it is in the data, without any hint in its question.
    return dataclasses.replace(self.prompter.start(asked, rows, script), example=example)

  def record_hints(self, proposals: Sequence[Proposal]) -> dict[str, float]:
    """Counts the trace tokens that `proposals` reveal as used, and returns the metrics of hints."""
    for proposal in proposals:
      self._traces.note_use(proposal.index, max(proposal.revealed()))
    return describe_hints(proposals) | self._traces.usage()


class Costs:
  """Adds up the tokens, arithmetic and time of a step's rounds."""

  def __init__(self) -> None:
    self._seconds = collections.defaultdict[str, float](float)
    self._tokens, self._slots, self._flops = 0, 0, 0.0

  def add(self, sampled: Sampled, **seconds: float) -> None:
    """Counts one round, with the seconds that each of its named phases took."""
    self._tokens += sampled.tokens
    self._slots += sampled.slots
    self._flops += sampled.flops
    for phase, duration in seconds.items():
      self._seconds[phase] += duration

  def metrics(self) -> dict[str, float]:
    """Returns the totals and the rates. A step that sampled nothing has no rates."""
    if not self._slots:
      return {"generated_tokens": 0}
    return {
      "generated_tokens": self._tokens,
      **{f"seconds_{phase}": duration for phase, duration in self._seconds.items()},
      "idle_slots": 1 - self._tokens / self._slots,
      "tokens_per_second": self._tokens / self._seconds["sample"],
      "flops_per_second_sample": self._flops / self._seconds["sample"],
    }
