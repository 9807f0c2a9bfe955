"""The sampler: it takes groups, has the engine decode their rows, and returns them finished."""

import collections
import dataclasses
import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from rl4reason.devices.mesh import shard_count
from rl4reason.models.model import Model
from rl4reason.rollouts.config import SamplingConfig
from rl4reason.rollouts.groups import Group, Rollout
from rl4reason.runtime import hosts
from rl4reason.sampling.decoding.engine import Engine, EngineStats
from rl4reason.sampling.decoding.requests import (
  Request,
  calls_of,
  check_fits,
  regrouped,
  with_whole_rows_closed,
)
from rl4reason.sampling.decoding.rows import Row
from rl4reason.sampling.decoding.sizes import Tuning, tuning_for
from rl4reason.sampling.decoding.weights import WeightSource
from rl4reason.sampling.plays import Asked, Ended, Mailbox, Seat, Withdrawn

Finished = tuple[Request, Group]


class Sampler:
  """Finishes groups roughly in the order in which they are submitted.

  Use it as `with sampler.set_weights(model):`, which frees the cache afterwards. With several
  hosts, all make the same calls, and all get every finished group.

  Attributes:
    config: the temperature and the limits.
    stats: the work since the weights were set.
    mailbox: takes the calls of coroutines.
  """

  def __init__(
    self, config: SamplingConfig, tuning: Tuning | None = None, *, for_training: bool = False
  ) -> None:
    """With `for_training`, a mixture's tokens keep their experts if rounding may change those."""
    self.config, self._tuning, self._for_training = config, tuning, for_training
    self.stats, self._group_size, self._seat_numbers = EngineStats(), 1, itertools.count()
    self._forget()

  def _forget(self) -> None:
    self._engine: Engine | None = None
    self._weights: tuple[Model, WeightSource | None] | None = None
    self.mailbox = Mailbox()
    self._requests = collections.deque[Iterator[Request]]()
    self._queue = collections.deque[Row]()  # Rows that have no shard yet.
    self._rollouts: dict[Request, dict[int, Rollout | None]] = {}  # None while a row is under way.
    self._places: dict[Row, tuple[Request, int]] = {}  # Of the rows that have no partner.
    self._unseated = collections.deque[tuple[Request, int]]()  # Rows that are yet to be played.
    self._seats: dict[int, Seat] = {}
    self._asked: dict[Row, Asked] = {}
    self._parked: dict[int, Row] = {}  # Each seat's last row, whose cache its next may use.
    self._finished: list[Finished] = []

  def set_weights(self, model: Model, members: WeightSource | None = None) -> Self:
    """Chooses the policy, or its perturbed `members`. Nothing goes to the devices yet."""
    model.check_not_donated()
    self._weights = model, members
    self._model, self.stats = dataclasses.replace(model, variables={}), EngineStats()
    return self

  def submit(self, requests: Iterable[Request]) -> None:
    """Adds requests to the queue, at any time. An iterator is read only as slots come free."""
    self._requests.append(iter(requests))

  def take(self) -> list[Finished]:
    """Returns the next few groups to finish, or none once nothing is left to sample.

    The devices decode the next chunk while the caller handles them. With several hosts, this waits
    for a group for each, so that all have one to grade.
    """
    while True:
      is_running = self.advance(listens=bool(self._seats), waits=not self._finished)
      if len(self._finished) >= (hosts.count() if is_running else 1):
        break
      if not (is_running or self._seats):
        break
    finished, self._finished = self._finished, []
    return finished

  def advance(self, *, listens: bool, waits: bool) -> bool:
    """Ends the chunk under way, starts the next, and returns whether there was one to start.

    Args:
      listens: whether to read the coroutines' calls in between.
      waits: whether to wait a moment for one, if no chunk was under way.
    """
    rows = self._engine.end_chunk() if self._engine else []
    answered = self._hand_out(rows)
    if listens:
      is_idle, started = waits and not rows, time.perf_counter()
      expected = max(len(self._seats), self.config.max_rows) if is_idle else answered
      for message in self.mailbox.read(waits=is_idle, expected=expected):
        self._obey(message)
      self.stats.seconds_waiting += time.perf_counter() - started
    if self._refill() and not self._engine:
      assert self._weights, "Call set_weights first."
      tuning = self._tuning or tuning_for(self._model, self.config.max_new_tokens)
      records = (
        self._for_training and not self._weights[1] and self._model.decoder.dtype != "float32"
      )
      self._engine = Engine(*self._weights, tuning, self.config, self.stats, records)
    if not self._engine:
      return False
    self._engine.expect(len(self._seats))
    return self._engine.start_chunk(self._queue, self._refill, self._group_size)

  def pause(self) -> dict[Request, Request]:
    """Returns, for each request that is yet to be taken, one that goes on from where it has got.

    The new one may be submitted under other weights. No group may have a partner.
    """
    self._hand_out(self._engine.end_chunk() if self._engine else [])
    paused = {x: dataclasses.replace(x, group=group, turns={}) for x, group in self._finished}
    paused |= {x: x for requests in self._requests for x in requests}
    turns: dict[Request, dict[int, Rollout]] = {request: {} for request in self._rollouts}
    for request, rows in self._rollouts.items():
      given = request.group.rollouts
      turns[request] = {i: x.without_first(len(given[i].tokens)) for i, x in rows.items() if x}
    for row, (request, index) in self._places.items():
      if len((turn := row.drawn().turn).tokens):
        turns[request][index] = turn
    return paused | {x: dataclasses.replace(x, turns=own) for x, own in turns.items()}

  def __enter__(self) -> Self:
    return self

  def __exit__(self, *_: object) -> None:
    """Closes any rollout that is still open, and frees the cache and the weights."""
    mailbox, is_playing = self.mailbox, bool(self._seats)
    self._forget()
    if is_playing:
      mailbox.cancel_plays()

  def _refill(self) -> bool:
    """Opens rollouts and reads requests until a row is queued, and returns whether one is."""
    while not self._queue:
      if self._unseated:
        if not self._has_seat_for(self._unseated[0][0]):
          break
        seat = Seat(
          next(self._seat_numbers),
          *self._unseated.popleft(),
          self._model,
          self.config,
          self.mailbox,
        )
        self._seats[seat.number] = seat
        self.mailbox.play(seat)
      elif not self._requests:
        break
      elif request := next(self._requests[0], None):
        self._begin(request)
      else:
        self._requests.popleft()
    return bool(self._queue)

  def _has_seat_for(self, request: Request) -> bool:
    assert self._weights
    most, shards = self.config.max_concurrent, shard_count(self._model.mesh, "batch")
    if self._model.decoder.arch.recurrence:  # A row that waits keeps its slot's state.
      most = min(most, shards * self.config.max_rows)
    if self._weights[1] and self._weights[1].is_exclusive:  # Changing members is slow.
      members = {request.member, *(seat.request.member for seat in self._seats.values())}
      most *= len(members) <= shards
    return len(self._seats) < most

  def _begin(self, request: Request) -> None:
    group = request.group
    self._group_size = max(self._group_size, len(group.rollouts))
    open_rows = [index for index, row in enumerate(group.rollouts) if not row.finish]
    if not open_rows:
      self._finished.append((request, group))
      return
    self._rollouts[request] = dict.fromkeys(open_rows)
    if group.partner:
      self._unseated.extend((request, index) for index in open_rows)
      return
    kin: dict[int, str] = {}
    for index, call in calls_of(request, self._model, self.config).items():
      row = Row(call, self._model, request, kin)
      if turn := request.turns.get(index):
        row.go_on_from(turn)
      if turn and turn.finish:
        self._record(request, index, group.rollouts[index].then(turn))
      else:
        self._queue.append(row)
        self._places[row] = request, index

  def _hand_out(self, rows: Sequence[Row]) -> int:
    """Passes a chunk's tokens on, and returns how many rollouts have had a turn answered."""
    turns, answered = {}, 0
    for row in rows:
      asked = self._asked.get(row)
      if asked and (row.finish or asked.streams):
        turns[asked.number] = row.drawn()
      if not row.finish:
        continue
      if asked:
        del self._asked[row]
      else:
        request, index = self._places.pop(row)
        self._record(request, index, request.group.rollouts[index].then(row.drawn().turn))
      if asked and asked.seat in self._seats:
        self._remove(self._parked.get(asked.seat))
        self._parked[asked.seat], answered = row, answered + 1
      else:
        self._remove(row)
    self.mailbox.deliver(turns)
    return answered

  def _obey(self, message: Asked | Withdrawn | Ended) -> None:
    if isinstance(message, Asked):
      row = Row(message.call, self._model, message.group)
      self._asked[row] = message
      earlier = None if message.seat is None else self._parked.pop(message.seat, None)
      if not (earlier and self._engine and self._engine.scheduler.resume(row, earlier)):
        self._queue.append(row)
    elif isinstance(message, Withdrawn):
      for row in [row for row, asked in self._asked.items() if asked.number == message.number]:
        del self._asked[row]
        self._queue.remove(row) if row in self._queue else self._remove(row)
    else:
      seat = self._seats.pop(message.seat)
      self._remove(self._parked.pop(message.seat, None))
      self._record(seat.request, seat.index, message.rollout)

  def _remove(self, row: Row | None) -> None:
    if row and self._engine:
      self._engine.scheduler.remove(row)

  def _record(self, request: Request, index: int, rollout: Rollout) -> None:
    rows: dict[int, Any] = self._rollouts[request]
    rows[index], group = rollout, request.group
    if not all(rows.values()):
      return
    del self._rollouts[request]
    if group.partner:
      group = regrouped(group, rows)
    else:
      group = dataclasses.replace(
        group, rollouts=tuple(rows.get(i, row) for i, row in enumerate(group.rollouts))
      )
    self._finished.append((request, group))


class Sampled(NamedTuple):
  """Finished groups, and what it took to sample them."""

  groups: list[Group]
  stats: EngineStats


def sample(
  model: Model,
  groups: Sequence[Group],
  config: SamplingConfig,
  key: jax.Array,
  tuning: Tuning | None = None,
) -> Sampled:
  """Continues every unfinished row of `groups` from the tokens that it already has.

  Args:
    model: the policy.
    groups: with several hosts, each passes the same ones and gets all of them back.
    config: the temperature and the limits.
    key: a JAX random key. A group's random numbers depend on it and on the group's index.
    tuning: by default, the one that suits the devices.
  """
  with Sampler(config, tuning).set_weights(model) as sampler:
    sampler.submit(requests_for(model, groups, config, key))
    by_number = {request.number: x for some in iter(sampler.take, []) for request, x in some}
  return Sampled([by_number[number] for number in range(len(groups))], sampler.stats)


def requests_for(
  model: Model,
  groups: Sequence[Group],
  config: SamplingConfig,
  key: jax.Array,
  first_number: int = 0,
  tag: Any = None,
) -> list[Request]:
  """Checks the groups, and returns requests for them that are numbered from `first_number`."""
  requests, data = [], np.asarray(jax.random.key_data(key))
  for number, given in enumerate(groups, first_number):
    group = given if given.partner else with_whole_rows_closed(given, model.tokenizer.stop_ids)
    check_fits(group, model, config.max_new_tokens)
    requests.append(Request(group, data, number, tag=tag))
  return requests
