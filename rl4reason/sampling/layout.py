"""Where a batch's given tokens go in the sampler's caches.

There are three levels, and each token is kept at the widest one that holds for it: what every
prompt starts with (a preamble), what the rows of a group share, and what a row has to itself.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from rl4reason.models.model import Model
from rl4reason.models.vision.inputs import ImageInputs
from rl4reason.rollouts.groups import Group, images_in
from rl4reason.sampling.image_tokens import image_inputs_of_packs
from rl4reason.sampling.packing import Packs, bucket, common_length, pack, pack_size, packed_length

_PREAMBLE_UNIT = 64  # Its length is rounded down to this, so that chance agreement changes nothing.


@dataclasses.dataclass(frozen=True)
class Layout:
  """B shards of P groups of G rows. Places are in `packs`, and -1 is padding."""

  packs: Packs
  preamble: np.ndarray  # [B, 1, S]
  grouped: np.ndarray  # [B, P, S]
  own: np.ndarray  # [B, P x G, S]
  owners: np.ndarray  # [B, T], a row that each token of `packs` belongs to
  last: np.ndarray  # [B, P x G], each row's last given token, which the first step reads
  open: np.ndarray  # [B, P x G], whether there is a row to sample
  image_inputs: ImageInputs | None

  def levels(self) -> list[np.ndarray]:
    """The places of each level that is in use. The last is the rows' own."""
    return [*([self.preamble] if self.preamble.size else []), self.grouped, self.own]


def seat(index: int, row: int, shape: tuple[int, int, int]) -> tuple[int, int]:
  """The shard and the place in it of a row of the batch's group `index`."""
  return index % shape[0], index // shape[0] * shape[2] + row


def lay_out(
  groups: Sequence[Group],
  shape: tuple[int, int, int],
  model: Model,
  unit: int,
  *,
  apart: bool = False,
) -> Layout:
  """Lays out the unfinished rows of `groups`, as `shape` (B, P, G), padding lengths to `unit`s.

  Groups that are kept `apart` share no token, even where their prompts are the same.
  """
  shards, count, rows = shape
  last = np.zeros((shards, count * rows), np.int32)
  given: dict[tuple[int, int], np.ndarray] = {}
  shared = []
  for index, group in enumerate(groups):
    sequences = {
      seat(index, g, shape): np.concatenate([group.prompt, row.tokens])
      for g, row in enumerate(group.rollouts)
      if row.finish is None
    }
    for place, tokens in sequences.items():
      given[place], last[place] = tokens[:-1], tokens[-1]
    shared.append(_common_start([tokens[:-1] for tokens in sequences.values()]))
  common = len(_common_start(shared)) if count > 1 and not apart else 0
  preamble = common // _PREAMBLE_UNIT * _PREAMBLE_UNIT
  cuts = {(b, n): len(shared[n // rows * shards + b]) for b, n in given}
  longest_own = max(len(given[place]) - cut for place, cut in cuts.items())
  widths = (
    preamble,
    bucket(max(cuts.values()) - preamble, unit),
    longest_own and bucket(longest_own),
  )

  lanes = [[tokens for (b, _), tokens in given.items() if b == shard] for shard in range(shards)]
  most = widths[0] + count * (widths[1] + rows * widths[2])
  longest = max(packed_length(lane, apart=apart) for lane in lanes)
  packs = pack(lanes, pack_size(model.decoder.arch, longest, most), model.kernel, apart=apart)
  first, second, third = (
    np.full((shards, size, width), -1, np.int32)
    for size, width in zip((1, count, count * rows), widths, strict=True)
  )
  is_open, paths = np.zeros(last.shape, bool), list(map(iter, packs.paths))
  owners = np.zeros_like(packs.tokens)
  for (b, n), cut in cuts.items():
    path, is_open[b, n] = next(paths[b]), True
    owners[b, path] = n
    first[b, 0] = path[:preamble]
    second[b, n // rows, : cut - preamble] = path[preamble:cut]
    third[b, n, : len(path) - cut] = path[cut:]
  image_inputs = image_inputs_of_packs(packs, images_in(groups), model)
  return Layout(packs, first, second, third, owners, last, is_open, image_inputs)


def _common_start(sequences: Sequence[np.ndarray]) -> np.ndarray:
  return sequences[0][: min(common_length(sequences[0], other) for other in sequences)]
