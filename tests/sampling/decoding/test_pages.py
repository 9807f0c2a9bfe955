import numpy as np
import pytest

from rl4reason.sampling.decoding.pages import PageAllocator, prefix_pages


@pytest.mark.parametrize("seed", range(5))
def test_every_row_reads_back_its_own_tokens_whatever_happens_to_the_others(seed):
  """A dict stands in for the pool. Each slot holds the member and its whole prefix."""
  rng, allocator, pool, rows = np.random.default_rng(seed), PageAllocator(4), {}, []

  def slots(cache, length):
    pages = [(page, i) for page in cache.pages for i in range(page.start, page.end)]
    assert [i for _, i in pages][:length] == list(range(length))
    return [(page.index, i - page.start) for page, i in pages[:length]]

  def write(cache, member, tokens):
    for i, slot in list(enumerate(slots(cache, len(tokens))))[cache.length :]:
      pool[slot] = member, *tokens[: i + 1]
    cache.length = len(tokens)

  reused = 0
  for _ in range(400):
    action, before = rng.random(), allocator.in_use
    if action < 0.3 or not rows:
      member, given = int(rng.integers(2)), (rng.random(rng.integers(14)) < 0.1).astype(np.int64)
      prefix = prefix_pages(np.split(given, [rng.integers(9)]), 4, member)
      tokens = [*given, 7]
      needed = allocator.pages_to_open(prefix, len(tokens))
      rows.append((cache := allocator.open(prefix), member, tokens))
      reused += cache.length
    elif action < 0.6:
      cache, member, tokens = rows[rng.integers(len(rows))]
      tokens += rng.integers(9, size=rng.integers(7)).tolist()
      needed = allocator.pages_to_reserve(cache, len(tokens))
    elif action < 0.95:
      allocator.release(rows.pop(rng.integers(len(rows)))[0])
      continue
    else:
      moves = {old: new for new, old in enumerate(allocator.compact())}
      pool = {(moves[page], i): x for (page, i), x in pool.items() if page in moves}
      assert allocator.extent == allocator.in_use
      continue
    allocator.reserve(cache, len(tokens))
    write(cache, member, tokens)
    assert allocator.in_use == before + needed
    assert allocator.in_use == len({page.index for cache, _, _ in rows for page in cache.pages})
    for cache, member, tokens in rows:
      expected = [(member, *tokens[: i + 1]) for i in range(len(tokens))]
      assert [pool[slot] for slot in slots(cache, len(tokens))] == expected
  assert reused > 0
