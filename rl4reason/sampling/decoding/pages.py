"""Keeps track, on the host, of which row's tokens each page of one shard's KV pool holds."""

import dataclasses
import hashlib
import heapq
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


@dataclasses.dataclass(eq=False, slots=True)
class Page:
  """Up to S consecutive tokens of a sequence, from index `start` to just before `end`."""

  index: int  # Its place in the pool.
  start: int
  end: int
  key: bytes | None = None  # Names the sequence up to `end`, if other rows may share the page.
  readers: int = 0


@dataclasses.dataclass(eq=False, slots=True)
class RowCache:
  """What the model remembers of one row. The scheduler reads only its `length`."""

  pages: list[Page]
  length: int  # The tokens that have been computed. The pages may have room for more.
  slot: int | None = None  # Where its recurrent state lies, if it has one.
  state_length: int = 0  # The tokens that this state has read.


class PrefixPage(NamedTuple):
  """A page of a row's given tokens. Rows that have the same key store the page once."""

  key: bytes
  start: int
  end: int


def prefix_pages(segments: Sequence[np.ndarray], size: int, member: int) -> list[PrefixPage]:
  """Cuts given tokens into pages.

  Args:
    segments: consecutive parts of the sequence. Each starts a new page, so that all of one, such
      as a group's prompt, can be shared by rows that go on in different ways.
    size: the tokens of a page.
    member: which weights read the tokens. Different ones share nothing.
  """
  pages, digest, start = [], hashlib.blake2b(str(member).encode(), digest_size=16), 0
  for segment in segments:
    for offset in range(0, len(segment), size):
      tokens = segment[offset : offset + size]
      digest.update(np.append(tokens, len(tokens)).tobytes())
      pages.append(PrefixPage(digest.digest(), start, start + len(tokens)))
      start += len(tokens)
  return pages


class PageAllocator:
  """Hands out the pages of one shard, lowest first, and counts each one's readers.

  A page of given tokens that loses its last reader is kept until its place is needed, since later
  rows of its group, or a retry of its prompt, may ask for it again.
  """

  def __init__(self, page_size: int) -> None:
    self.page_size = page_size
    self.in_use = 0  # Pages with a reader.
    self._pages: list[Page | None] = []
    self._free: list[int] = []  # A heap.
    self._by_key: dict[bytes, Page] = {}
    self._idle: dict[Page, None] = {}  # In the order in which they lost their last reader.

  @property
  def extent(self) -> int:
    """How many pages the pool must have to hold every page that has been handed out."""
    return len(self._pages)

  def pages_to_open(self, prefix: Sequence[PrefixPage], length: int) -> int:
    """Returns by how much `open` and then `reserve` would raise `in_use`."""
    shared = sum(page.readers > 0 for page in self._stored(prefix))
    given = prefix[-1].end if prefix else 0
    return len(prefix) - shared + -(-(length - given) // self.page_size)

  def open(self, prefix: Sequence[PrefixPage]) -> RowCache:
    """Returns a new row's cache. The caller must compute its given tokens from `length` on."""
    pages = list(map(self._read, self._stored(prefix)))
    length = pages[-1].end if pages else 0
    for key, start, end in prefix[len(pages) :]:
      pages.append(self._allocate(start, end, key))
      self._by_key[key] = pages[-1]
    return RowCache(pages, length)

  def pages_to_reserve(self, cache: RowCache, length: int) -> int:
    """Returns by how much `reserve` would raise `in_use`."""
    return max(0, -(-(length - self._room(cache)) // self.page_size))

  def reserve(self, cache: RowCache, length: int) -> None:
    """Makes room for the row's first `length` tokens. A row never writes into a shared page."""
    for start in range(self._room(cache), length, self.page_size):
      cache.pages.append(self._allocate(start, start + self.page_size))

  def release(self, cache: RowCache) -> None:
    """Gives up all of a row's pages."""
    while cache.pages:
      page = cache.pages.pop()
      page.readers -= 1
      if page.readers:
        continue
      self.in_use -= 1
      if page.key:
        self._idle[page] = None
      else:
        self._drop(page)

  def compact(self) -> list[int]:
    """Renumbers the pages in use from 0, forgets the others, and returns their old places."""
    for page in list(self._idle):
      self._drop(page)
    pages = [page for page in self._pages if page]
    places = [page.index for page in pages]
    for index, page in enumerate(pages):
      page.index = index
    self._pages, self._free = [*pages], []
    return places

  def spans(self, count: int) -> np.ndarray:
    """Returns the starts and the ends [2, count] of the pool's pages, with zeros for free ones."""
    spans = [(page.start, page.end) if page else (0, 0) for page in self._pages]
    return np.array(spans + [(0, 0)] * (count - len(spans)), np.int32).T

  def _stored(self, prefix: Sequence[PrefixPage]) -> list[Page]:
    keys = itertools.takewhile(self._by_key.__contains__, (page.key for page in prefix))
    return [self._by_key[key] for key in keys]

  def _room(self, cache: RowCache) -> int:
    return cache.pages[-1].end if cache.pages else 0

  def _read(self, page: Page) -> Page:
    self._idle.pop(page, None)
    self.in_use += not page.readers
    page.readers += 1
    return page

  def _allocate(self, start: int, end: int, key: bytes | None = None) -> Page:
    if not self._free and self._idle:
      self._drop(next(iter(self._idle)))
    page = Page(heapq.heappop(self._free) if self._free else len(self._pages), start, end, key)
    self._pages[page.index : page.index + 1] = [page]
    return self._read(page)

  def _drop(self, page: Page) -> None:
    self._idle.pop(page, None)
    if page.key and self._by_key.get(page.key) is page:
      del self._by_key[page.key]
    self._pages[page.index] = None
    heapq.heappush(self._free, page.index)
