import numpy as np
import pytest

from rl4reason.models.attention.packing import bucket, divide, pack
from rl4reason.models.hf.config import read_architecture
from rl4reason.models.hub import HF_CONFIGS

LARGE = read_architecture(HF_CONFIGS["Qwen/Qwen2.5-1.5B"], "")


def random_sequences(seed, count, longest):
  """Few distinct tokens, so that prefixes, and some whole sequences, are shared."""
  rng = np.random.default_rng(seed)
  return [rng.choice([0, 1, 256], rng.integers(1, longest + 1)) for _ in range(count)]


def test_buckets_are_few_and_tight():
  sizes = {bucket(n) for n in range(8193)}
  assert sorted(sizes)[:8] == [16, 32, 48, 64, 96, 128, 192, 256] and len(sizes) == 18
  assert all(n <= bucket(n) <= max(n + 16, 1.5 * n) for n in range(8193))
  assert all(n <= bucket(n, 1, 4) <= 1.25 * n for n in range(1, 8193))


@pytest.mark.parametrize("seed", range(20))
def test_each_prefix_is_stored_once_and_sees_only_itself(seed):
  sequences = random_sequences(seed, 20, 6)
  packs = pack([sequences], 128, "blockwise")
  prefixes = {tuple(tokens[:n]) for tokens in sequences for n in range(1, len(tokens) + 1)}
  assert packs.count == len(prefixes)
  assert packs.seen == sum(map(len, prefixes))
  places, ends = np.arange(128), packs.prefix_tree.ends[0]
  for tokens, path in zip(sequences, packs.paths[0], strict=True):
    assert packs.tokens[0, path].tolist() == tokens.tolist()
    assert packs.parents[0, path[1:]].tolist() == path[:-1].tolist()
    for depth, place in enumerate(path):
      assert packs.prefix_tree.depths[0, place] == depth
      assert places[(places <= place) & (place < ends)].tolist() == path[: depth + 1].tolist()


@pytest.mark.parametrize("kernel", ["blockwise", "cudnn"])
@pytest.mark.parametrize(("tokens", "shards"), [(1, 1), (700, 1), (700, 3), (10**6, 4)])
def test_every_sequence_is_dealt_once_to_a_pack_that_holds_it(tokens, shards, kernel):
  sequences = random_sequences(0, 50, 300)
  packs, size = divide(sequences, LARGE, kernel, tokens=tokens, rows=16, shards=shards)
  assert sorted(index for indices in packs for index in indices) == list(range(50))
  assert len(packs) % shards == 0 and size % 128 == 0 and size <= max(384, tokens + 127)
  lengths = [pack([[sequences[i] for i in indices]], size, "blockwise").count for indices in packs]
  assert max(map(len, packs)) <= 16 and size / 2 < max(lengths) <= size
