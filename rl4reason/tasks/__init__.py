"""Built-in problem sets, by the names that `data.train` and `data.eval` accept."""

import functools
from collections.abc import Callable

from rl4reason.data.example import Example
from rl4reason.tasks.countdown import countdown
from rl4reason.tasks.echo import echo
from rl4reason.tasks.word_problems import word_problems

BUILT_IN: dict[str, Callable[[], list[Example]]] = {
  "countdown:train": functools.partial(countdown, "train"),
  "countdown:test": functools.partial(countdown, "test"),
  "echo:train": functools.partial(echo, held_out=False),
  "echo:test": functools.partial(echo, held_out=True),
  "word_problems:train": functools.partial(word_problems, "train"),
  "word_problems:dev": functools.partial(word_problems, "dev"),
  "word_problems:test": functools.partial(word_problems, "test"),
}
