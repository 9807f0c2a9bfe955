"""Readers of file formats. Each yields rows as dicts, with where each was found."""

from collections.abc import Callable, Sequence
from typing import Any

Row = tuple[str, dict[str, Any]]
HeaderScore = Callable[[Sequence[str]], int]  # How many of the needed fields some names cover.
