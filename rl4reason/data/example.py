"""One problem, and how problems are told apart."""

import dataclasses
import hashlib
import json
import string
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rl4reason.data.chats import with_images
from rl4reason.data.images import Message, as_message, as_picture, pictures_in

_UNWRITTEN = str.maketrans("", "", string.whitespace + "$\\")


@dataclasses.dataclass(frozen=True, slots=True)
class Turn:
  text: str  # What the model wrote, or an expert.
  reply: Message = ()  # Text and images. An expert's turn without one gets the environment's.

  def __post_init__(self) -> None:
    object.__setattr__(self, "reply", as_message(self.reply))


@dataclasses.dataclass(frozen=True, slots=True)
class Example:
  question: str  # With its options, if it has any.
  answer: str  # For multiple choice, the right option's label.
  solution: str | None = None  # Worked steps that end in the answer.
  _: dataclasses.KW_ONLY
  images: Sequence[Any] = ()  # Paths, bytes, PIL images or arrays; each becomes a `Picture`.
  earlier_turns: Sequence[Turn] = ()  # The expert's, if `solution` is the last of several.
  alternatives: tuple[str, ...] = ()  # Other answers that are right too.
  options: Mapping[str, str] | None = None  # By label.
  level: int | float | str | None = None
  subject: str | None = None
  extra: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # A row's other fields.
  # Where it was read from, such as "train.jsonl, line 12".
  origin: str = dataclasses.field(default="", compare=False)

  def __post_init__(self) -> None:
    if not isinstance(self.images, tuple) or self.images:
      images = self.images if isinstance(self.images, list | tuple) else [self.images]
      object.__setattr__(self, "images", tuple(map(as_picture, images)))

  def message(self) -> Message:
    """The question with its images."""
    return with_images(self.question, self.images)

  def __str__(self) -> str:
    question = self.question if len(self.question) <= 120 else self.question[:117] + "..."
    return f"{self.origin} ({question!r})" if self.origin else repr(question)

  def details(self) -> dict[str, Any]:
    """Those of the optional fields that it has, as JSON data."""
    values = list(self.alternatives) or None, self.options, self.level, self.subject, self._keys()
    named = zip(("alternatives", "options", "level", "subject", "image_keys"), values, strict=True)
    return {name: value for name, value in named if value is not None}

  def fingerprint(self) -> str:
    """A digest of the question and its images, without case, spacing and $ signs."""
    text = (
      unicodedata.normalize("NFKC", self.question).casefold().translate(_UNWRITTEN).rstrip(".?")
    )
    return hashlib.sha256(f"{text}{self._keys() or ''}".encode(errors="replace")).hexdigest()[:16]

  def _keys(self) -> Any:
    """Stored generations keep these in place of the images."""
    return [image.key for image in self.images] or self.extra.get("image_keys")


def version_1_digest(examples: Iterable[Example]) -> str:
  """Returns the digest by which a workdir without `inputs` knows its examples."""
  digest = hashlib.sha256()
  for example in examples:
    images = [*example.images, *pictures_in(x for t in example.earlier_turns for x in t.reply)]
    more = [turn.text for turn in example.earlier_turns] + [image.key for image in images]
    digest.update(json.dumps([example.question, example.answer, example.solution, *more]).encode())
  return digest.hexdigest()[:16]


def label_key(label: object) -> str:
  """Returns the same text for labels that differ only in case, spacing or Unicode form."""
  return " ".join(unicodedata.normalize("NFKC", str(label)).casefold().split())
