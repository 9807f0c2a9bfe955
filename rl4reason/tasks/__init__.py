"""Built-in problem sets, by the names that `data.train` and `data.eval` accept."""

import functools
from collections.abc import Callable

from rl4reason.data.example import Example
from rl4reason.tasks.chains import chains, echo, skipping_chains
from rl4reason.tasks.countdown import countdown
from rl4reason.tasks.expressions import expressions
from rl4reason.tasks.parity import parity
from rl4reason.tasks.products import products
from rl4reason.tasks.word_problems import stories, story_sums, word_problems

_SPLITS: dict[str, tuple[Callable[..., list[Example]], tuple[str, ...]]] = {
  "chains": (chains, ("warm_up", "train", "dev", "test")),
  "countdown": (countdown, ("train", "test")),
  "echo": (echo, ("train", "test")),
  "expressions": (expressions, ("train", "dev", "test")),
  "parity": (parity, ("drills", "train", "dev", "test")),
  "parity_24": (functools.partial(parity, length=24), ("drills", "train", "dev", "test")),
  "products": (products, ("train", "dev", "test")),
  "skipping_chains": (skipping_chains, ("warm_up", "train")),
  "stories": (stories, ("train", "dev", "test")),
  "story_sums": (story_sums, ("train", "dev", "test")),
  "word_problems": (word_problems, ("train", "dev", "test")),
}
BUILT_IN: dict[str, Callable[[], list[Example]]] = {
  f"{name}:{split}": functools.partial(generate, split)
  for name, (generate, splits) in _SPLITS.items()
  for split in splits
}
