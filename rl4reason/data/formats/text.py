"""Decodes a text file in the encoding that chardet finds."""

import codecs
import itertools
from collections.abc import Iterator
from typing import Any

from rl4reason.runtime.errors import UserError

MAX_ROW_CHARACTERS = 2**27
_BLOCK = 2**17
# chardet's confidence. Sums such as "£1+£5" have no language, and fit every code page equally ill.
_SURE, _GUESS = 0.7, 0.01
_ENCODINGS = (
  *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
  *("cp1251", "cp1252", "cp1253", "gb18030", "big5", "cp932", "cp949"),
)


def read_pieces(file: Any, name: str) -> Iterator[str]:
  """Yields a file's text in pieces of any length, with its line endings as they are.

  Args:
    file: a binary file, which may be a pipe.
    name: what to call the file in the `UserError` that is raised if it is not text.
  """
  line = 1
  try:
    for piece in _decoded(iter(lambda: file.read(_BLOCK), b"")):
      if "\0" in piece:
        line += piece.count("\n", 0, piece.index("\0"))
        raise UserError(f"{name}, line {line} holds a zero byte, so it is not text.")
      line += piece.count("\n")
      yield piece
  except UnicodeDecodeError as error:
    line += error.object.count(b"\n", 0, error.start)
    raise UserError(
      f"{name}, line {line} mixes {error.encoding.upper()} with other bytes, or is not text. "
      "Save it as UTF-8."
    ) from None


def _decoded(blocks: Iterator[bytes]) -> Iterator[str]:
  for block in blocks:
    if block.isascii() and b"\0" not in block:  # It would tell chardet nothing.
      yield block.decode()
    else:
      sample = block + next(blocks, b"")
      yield from codecs.iterdecode(itertools.chain([sample], blocks), _encoding(sample))


def _encoding(sample: bytes) -> str:
  import chardet

  found = chardet.detect(sample, include_encodings=_ENCODINGS, max_bytes=len(sample))
  if found["confidence"] >= _SURE:
    return found["encoding"] or "utf-8"
  # One damaged byte makes chardet take UTF-8 for a code page, which would garble all the rest.
  text = sample.decode(errors="replace")
  if 2 * text.count("\ufffd") <= len(text) - len(text.encode("ascii", "ignore")):
    return "utf-8"
  return found["encoding"] if found["encoding"] and found["confidence"] > _GUESS else "cp1252"
