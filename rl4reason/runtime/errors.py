"""The error for mistakes that the user can fix."""

import contextlib
import difflib
import os
import traceback
from collections.abc import Iterable, Iterator


class UserError(Exception):
  """Bad input. The command line prints the message alone, so it names the cause and the fix."""


class TaskError(UserError):
  """The user's reward, guide or environment failed, so it may be edited before the run resumes."""


@contextlib.contextmanager
def needs_extra(extra: str, user: str) -> Iterator[None]:
  """Turns a failed import in the block into a `UserError` with the extra's install command."""
  try:
    yield
  except ModuleNotFoundError as error:
    raise UserError(
      f"{user} needs the package {error.name}. Run: pip install 'rl4reason[{extra}]'"
    ) from None


def where_raised(error: BaseException) -> str:
  """Returns the error's type and message, with the file and line that raised it."""
  frame = traceback.extract_tb(error.__traceback__)[-1]
  return (
    f"{type(error).__name__}: {error} ({os.path.basename(frame.filename)}, line {frame.lineno})"
  )


def suggest(name: str, known: Iterable[str]) -> str:
  """Returns a sentence that suggests the `known` name nearest to `name`, or else lists them all."""
  names = sorted(known)
  if near := difflib.get_close_matches(name, names, n=1, cutoff=0.75):
    return f"Did you mean '{near[0]}'?"
  return f"Choose from: {', '.join(names)}."


def abridge(names: Iterable[str], most: int = 5) -> str:
  """Joins the first `most` names with commas, and says how many more there are."""
  listed = list(map(str, names))
  more = f" and {len(listed) - most} more" if len(listed) > most else ""
  return ", ".join(listed[:most]) + more
