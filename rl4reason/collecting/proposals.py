"""The parts of a round of sampling that RL and evolution strategies share."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Iterator, Sequence

from rl4reason.collecting.guide import Guide, Proposal, is_plain
from rl4reason.collecting.step_metrics import describe_hints
from rl4reason.collecting.stream import ExampleStream, Keep
from rl4reason.models.model import Model
from rl4reason.rewards.extraction import marker_of
from rl4reason.rewards.protocol import AnyReward
from rl4reason.rewards.scoring import script_of
from rl4reason.rollouts.config import SamplingConfig
from rl4reason.rollouts.groups import Group
from rl4reason.runtime.errors import TaskError
from rl4reason.runtime.user_code import UserCode
from rl4reason.sampling.decoding.engine import EngineStats
from rl4reason.sampling.prompts import Prompter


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

  def propose(self, count: int, step: int, keep: Keep | None = None) -> list[Proposal]:
    """Returns the guide's first proposals for the next `count` examples."""
    traces = None if is_plain(self._guide) else self._traces
    wanted = count, self._n, traces
    unguided = self._stream.propose_kept(*wanted, keep) if keep else self._stream.propose(*wanted)
    with UserCode("guide"):
      proposals = self._guide.propose(unguided, self.prompter.tokenizer, step)
    if not proposals:
      raise TaskError(
        "The guide's propose() returned no proposals. To skip examples, "
        "pass keep= to collect in a step function."
      )
    return proposals

  def start(self, proposal: Proposal, *, is_graded: bool = True) -> Group:
    """Returns the group that the sampler continues: the prompt's tokens and each row's prefix."""
    if len(proposal.prefixes) != self._n:
      raise TaskError(f"A guide must give each group {self._n} prefixes.")
    example, trace, prefixes = proposal.example, proposal.trace, proposal.prefixes
    rows = [trace.row(prefix) for prefix in prefixes] if trace else prefixes
    script = script_of(self._reward, example, self.prompter.tokenizer, proposal.rng)
    asked = dataclasses.replace(example, question=proposal.question)
    # The reward sees the example as it is in the data, without any hint in its question.
    group = self.prompter.start(asked, rows, script, is_graded=is_graded)
    return dataclasses.replace(group, example=example)

  def with_trace(self, proposal: Proposal) -> Proposal:
    """Returns a proposal with its trace, which one that comes from a checkpoint lacks."""
    if proposal.trace or is_plain(self._guide):
      return proposal
    return dataclasses.replace(proposal, trace=self._traces.get(proposal.index))

  def record_hints(self, proposals: Sequence[Proposal]) -> dict[str, float]:
    """Counts the trace tokens that `proposals` reveal as used, and returns the metrics of hints."""
    for proposal in proposals:
      self._traces.note_use(proposal.index, max(proposal.revealed()))
    return describe_hints(proposals) | self._traces.usage()


class Costs:
  """Times the phases of a step's sampling. The time outside any named phase is the sampler's."""

  def __init__(self) -> None:
    self._seconds, self._started = collections.defaultdict[str, float](float), time.perf_counter()

  @contextlib.contextmanager
  def timing(self, phase: str) -> Iterator[None]:
    """Adds the duration of the block to `phase`."""
    started = time.perf_counter()
    yield
    self._seconds[phase] += time.perf_counter() - started

  def metrics(self, stats: EngineStats) -> dict[str, float]:
    """Returns the totals and the rates. A step that sampled nothing has no rates."""
    if not stats.slots:
      return {"generated_tokens": 0}
    seconds = time.perf_counter() - self._started - sum(self._seconds.values())
    return {
      "generated_tokens": stats.tokens,
      "decode_steps": stats.decode_steps,
      "occupancy": stats.occupancy,
      "idle_slots": 1 - stats.used_slots / stats.slots,
      "seconds_sample": seconds,
      **({"seconds_waiting": stats.seconds_waiting} if stats.seconds_waiting else {}),
      **{f"seconds_{phase}": duration for phase, duration in self._seconds.items()},
      "tokens_per_second": stats.tokens / seconds,
      "flops_per_second_sample": stats.flops / seconds,
    }
