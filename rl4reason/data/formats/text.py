"""Decodes text as people save it: UTF-8, UTF-16, UTF-32 or Windows-1252, with any line ending.

A statistical detector such as charset_normalizer does not suit this data. It scores text by how
much it looks like prose, and so it reads some valid UTF-8 that is full of LaTeX as Windows-1252.
"""

import codecs
import io
import re
from collections.abc import Iterator
from typing import Any

from rl4reason.runtime.errors import UserError

MAX_ROW_CHARACTERS = 2**27
_PIECE = 2**20
_UNDECODED = re.compile("[\udc80-\udcff]")
# No Western word has four accented letters in a row, so these are from another code page.
_OTHER_ALPHABET = re.compile("[\udca1-\udcff]{4}")
_NON_ASCII = re.compile("[^\0-\x7f\udc80-\udcff]")


def read_pieces(file: Any, name: str) -> Iterator[str]:
  """Yields the lines of a file as text, with "\\n" endings. A very long one comes in pieces.

  Args:
    file: a buffered binary file, which may be a pipe.
    name: what to call the file in the `UserError` that is raised if it is not text.
  """
  encoding = _wide_encoding(file.peek(4)[:4])
  errors = "strict" if encoding else "surrogateescape"
  text = io.TextIOWrapper(file, encoding or "utf-8", errors)
  number, legacy = 1, None
  try:
    while piece := text.readline(_PIECE):
      if "\0" in piece:
        raise UserError(f"{name}, line {number} holds a zero byte, so it is not text.")
      if not piece.isascii():
        undecoded = bool(_UNDECODED.search(piece))
        legacy = undecoded if legacy is None else legacy
        if undecoded != legacy or (undecoded and len(_NON_ASCII.findall(piece)) > 1):
          raise UserError(f"{name}, line {number} mixes UTF-8 with other bytes. Save it as UTF-8.")
        if undecoded:
          if _OTHER_ALPHABET.search(piece):
            raise UnicodeError
          piece = piece.encode("utf-8", errors).decode("cp1252")
        # Joining files leaves byte-order marks at the start of later lines too.
        piece = piece.lstrip("\ufeff")
      yield piece
      number += piece.endswith("\n")
  except UnicodeError:
    raise UserError(
      f"{name}, line {number} is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8."
    ) from None


def _wide_encoding(start: bytes) -> str | None:
  """Recognises UTF-16 or UTF-32 by a byte-order mark, or by the zero bytes of ASCII characters."""
  if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
    return "utf-32"
  if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
    return "utf-16"
  zeros = [index for index, byte in enumerate(start) if byte == 0]
  return "utf-16-le" if zeros == [1, 3] else "utf-16-be" if zeros == [0, 2] else None
