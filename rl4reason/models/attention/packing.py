"""Lays token sequences out as packs, in which a prefix that several share is stored once."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl4reason.models.architecture import Architecture, Recurrence, tokens_worth
from rl4reason.models.attention.cudnn import Paths
from rl4reason.models.attention.prefix_tree import UNIT, Chunks, Kernel, PrefixTreeMask

# Every size of pack is compiled, which only pays if it spares about this much arithmetic.
_WORTH_A_SHAPE = 2e10
# cuDNN's padded copy of a pack's sequences has one of these multiples of the pack's tokens. With
# so few sizes and widths, a run compiles few shapes. The wider ones hold a response whose limit is
# a power of two, with a prompt of a quarter of that.
_USUALLY_GATHERED, _MOST_GATHERED = 4, 8
_PADDED_WIDTHS = (128, 256, 640, 2560, 10_240, 40_960)
_MANY_PACKS = 8  # For a shard. Smaller packs would then save too little to be worth compiling.
# A recurrent layer takes this many tokens at a time. Branches cut chunks short, so a pack has room
# for some multiple of the chunks that one unbranched sequence would need.
_CHUNK, _USUAL_CHUNKS, _MOST_CHUNKS = 32, 2, 4


def bucket(size: int, unit: int = 16, per_doubling: int = 2) -> int:
  """Rounds `size` up along 1, 2, 3, 4, 6, 8, 12, ... units, so that few shapes are compiled."""
  units = max(1, -(-size // unit))
  step = max(1, (1 << (units - 1).bit_length()) // (2 * per_doubling))
  return -(-units // step) * step * unit


def power_of_two(size: int) -> int:
  """Returns the smallest power of two that is at least `size`."""
  return 1 << max(size - 1, 0).bit_length()


def pack_size(arch: Architecture, tokens: int, most: int) -> int:
  """Returns the padded size of a pack of `tokens`. Small models always use the largest size."""
  unit = max(UNIT, tokens_worth(arch, _WORTH_A_SHAPE))
  return min(bucket(tokens, unit, per_doubling=8), -(-most // UNIT) * UNIT)


def common_length(a: np.ndarray, b: np.ndarray) -> int:
  """Returns the length of the prefix that two sequences share."""
  differ = np.flatnonzero(a[: len(b)] != b[: len(a)])
  return int(differ[0]) if len(differ) else min(len(a), len(b))


@dataclasses.dataclass(frozen=True)
class Packs:
  """B packs of T tokens."""

  ids: np.ndarray  # [B, T]
  parents: np.ndarray  # [B, T], the place of the token before
  prefix_tree: PrefixTreeMask
  paths: list[list[np.ndarray]]  # For each pack and each of its sequences, the tokens' places.
  count: int  # Tokens that are not padding.
  seen: int  # The keys that those see between them.

  @property
  def tokens(self) -> np.ndarray:
    """The ids for the devices, with zeros for an image's."""
    return np.maximum(self.ids, 0).astype(np.int32)


def pack(
  lanes: Sequence[Sequence[np.ndarray]],
  size: int,
  kernel: Kernel,
  *,
  recurrence: Recurrence | None = None,
  worst_case: bool = False,
) -> Packs:
  """Returns one pack of `size` tokens for each list of sequences.

  A model with `recurrence` also needs them in chunks.
  With `worst_case`, the mask takes the most memory that any packs of this size could need.
  """
  tokens = np.zeros((len(lanes), size), np.int64)
  parents, depths = np.zeros((2, len(lanes), size), np.int32)
  ends = np.tile(np.arange(1, size + 1, dtype=np.int32), (len(lanes), 1))
  paths: list[list[Any]] = [[None] * len(sequences) for sequences in lanes]
  count = 0
  for b, sequences in enumerate(lanes):
    path, used = np.zeros(0, np.int32), 0
    for index, shared in _depth_first(sequences):
      sequence = sequences[index]
      new = np.arange(used, used + len(sequence) - shared, dtype=np.int32)
      paths[b][index] = path = np.concatenate([path[:shared], new])
      used += len(new)
      tokens[b, new], depths[b, new] = sequence[shared:], np.arange(shared, len(sequence))
      ends[b, path], parents[b, path[1:]] = used, path[:-1]
    count += used
  padded = _padded(paths, size, worst_case) if kernel == "cudnn" else None
  chunks = _chunked(paths, size, recurrence.taps, worst_case) if recurrence else None
  prefix_tree = PrefixTreeMask(ends, depths, padded, chunks, kernel)
  return Packs(tokens, parents, prefix_tree, paths, count, count + int(depths.sum(dtype=np.int64)))


def divide(
  sequences: Sequence[np.ndarray],
  arch: Architecture,
  kernel: Kernel,
  *,
  tokens: int,
  rows: int,
  shards: int,
) -> tuple[list[list[int]], int]:
  """Deals sequences to packs of at most `tokens` and `rows`, but never cuts one.

  Returns the indices in each pack, of which there are a multiple of `shards`, and the smallest
  size with which so many packs will do.
  """
  order, longest = _depth_first(sequences), max(map(len, sequences))
  most = tokens if longest <= tokens else bucket(longest, UNIT, per_doubling=4)

  def fill(size: int) -> list[list[int]]:
    packs: list[list[int]] = []
    used = widest = chunks = 0
    for index, shared in order:
      length, held = len(sequences[index]), len(packs[-1]) if packs else rows
      used, widest = used + length - shared, max(widest, length)
      spread = (
        kernel == "cudnn" and (held + 1) * _padded_width(widest, size) > _MOST_GATHERED * size
      )
      # A sequence's branch may cut an earlier chunk in two.
      chunks += -(-(length - shared) // _CHUNK) + 1
      is_cut_up = arch.recurrence and chunks > _MOST_CHUNKS * size // _CHUNK
      if used > size or held == rows or spread or is_cut_up:
        packs.append([])
        used, widest, chunks = length, length, -(-length // _CHUNK)
      packs[-1].append(index)
    return packs

  count = math.ceil(len(fill(pack_size(arch, most, most))) / shards) * shards
  size = pack_size(arch, most if count >= _MANY_PACKS * shards else longest, most)
  while len(packs := fill(size)) > count:
    size = pack_size(arch, size + 1, most)
  return packs + [[]] * (count - len(packs)), size


def _depth_first(sequences: Sequence[np.ndarray]) -> list[tuple[int, int]]:
  """Indices in sorted order, each with how many tokens it shares with the one before."""
  order = sorted(range(len(sequences)), key=lambda i: sequences[i].astype(">i8").tobytes())
  return [
    (i, common_length(sequences[order[n - 1]], sequences[i]) if n else 0)
    for n, i in enumerate(order)
  ]


def _padded_width(longest: int, size: int) -> int:
  return min([size, *(width for width in _PADDED_WIDTHS if width >= longest)])


def _padded(paths: list[list[np.ndarray]], size: int, worst_case: bool) -> Paths:
  # Equal sequences, such as a group's rows before they are sampled, end at the same place.
  lanes = [list({path[-1]: path for path in lane if len(path)}.values()) for lane in paths]
  width = _padded_width(max((len(path) for lane in lanes for path in lane), default=0), size)
  needed, rows = max(map(len, lanes)), _USUALLY_GATHERED * size // width
  if worst_case or needed > rows:
    rows = max(needed, _MOST_GATHERED * size // width)
  places, homes = (np.zeros((len(lanes), *x), np.int32) for x in [(rows, width), (size,)])
  lengths = np.ones((len(lanes), rows), np.int32)
  for b, lane in enumerate(lanes):
    for n, path in enumerate(lane):
      places[b, n, : len(path)], lengths[b, n] = path, len(path)
      homes[b, path] = n * width + np.arange(len(path))
  return Paths(places, lengths, homes)


def _chunked(paths: list[list[np.ndarray]], size: int, taps: int, worst_case: bool) -> Chunks:
  before, runs = np.full((len(paths), size + 1), size, np.int32), []
  for b, lane in enumerate(paths):
    for path in lane:
      before[b, path[1:]] = path[:-1]
    used = max((path[-1] + 1 for path in lane if len(path)), default=0)
    branches = np.flatnonzero(before[b, :used] != np.arange(used) - 1)
    cuts = np.unique(np.minimum([0, used, *branches, *before[b, branches] + 1], used))
    pairs = itertools.pairwise(cuts.tolist())
    runs.append(
      [(i, min(i + _CHUNK, end)) for start, end in pairs for i in range(start, end, _CHUNK)]
    )
  needed, room = max(map(len, runs)), _USUAL_CHUNKS * size // _CHUNK
  if worst_case or needed > room:
    room = max(needed, _MOST_CHUNKS * size // _CHUNK)
  places = np.full((len(paths), room, _CHUNK), size, np.int32)
  parents = np.full((len(paths), room), -1, np.int32)
  for b, own in enumerate(runs):
    ending_at = {end - 1: n for n, (_, end) in enumerate(own)}
    for n, (start, end) in enumerate(own):
      places[b, n, : end - start] = range(start, end)
      parents[b, n] = ending_at.get(before[b, start], -1)
  earlier = [before]
  while len(earlier) < taps - 1:
    earlier.insert(0, np.take_along_axis(before, earlier[0], 1))
  return Chunks(
    places, parents, np.array(list(map(len, runs)), np.int32), np.stack(earlier, 1)[..., :size]
  )
