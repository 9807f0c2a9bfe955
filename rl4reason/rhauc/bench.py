"""RH-Bench's two files, or a stand-in made of any reasoning questions and COCO's boxes."""

import collections
import dataclasses
import itertools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rl4reason.data.example import Example
from rl4reason.data.fields import FieldNames
from rl4reason.data.files import read_rows
from rl4reason.data.images import as_picture
from rl4reason.data.options import listed_in, read_options, with_options
from rl4reason.data.values import as_text
from rl4reason.rhauc.metric import HALVES
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import read_json
from rl4reason.tasks.sources import load_examples

_FILES = ("reason_data.json", "halu_data.json")
_LEAST_AREA = 0.01  # Of the image, for a thing to be asked about.


@dataclasses.dataclass(frozen=True)
class Bench:
  """Reasoning and perception questions, from RH-Bench itself or from a stand-in."""

  examples: list[Example]  # Each one's subject is its half.
  is_stand_in: bool


def read_bench(folder: Path, limit: int | None = None) -> Bench:
  """Reads the first `limit` reasoning questions and the first `limit` perception questions."""
  halves: list[Any]
  if is_published := any((folder / name).exists() for name in _FILES):
    halves = [_published(folder / name) for name in _FILES]
  else:
    found = [
      sorted([*folder.glob(x), *folder.glob(f"*/{x}")]) for x in ("*.jsonl", "instances*.json")
    ]
    if not all(found):
      raise UserError(
        f"{folder} has neither RH-Bench's {' and '.join(_FILES)} nor, for a stand-in, a .jsonl "
        "file of reasoning questions and COCO's instances*.json."
      )
    halves = [load_examples(found[0][0]), _of_coco(found[1][0])]
  examples = []
  for name, half in zip(HALVES, halves, strict=True):
    if not (taken := [dataclasses.replace(x, subject=name) for x in itertools.islice(half, limit)]):
      raise UserError(f"{folder} has no {name} questions.")
    examples += taken
  return Bench(examples, not is_published)


def _published(path: Path) -> Iterator[Example]:
  """Reads one of RH-Bench's files. Answers are kept as written, since some are not labels."""
  for origin, row in read_rows(path, FieldNames()):
    try:
      if missing := [name for name in ("question", "answer", "image") if row.get(name) is None]:
        raise UserError(f"there is no '{missing[0]}'.")
      question, answer = as_text(row["question"]), as_text(row["answer"])
      if options := read_options(row.get("options")):
        question = with_options(question, options)
      # Some rows spell the other kind "free_from".
      is_choice = row.get("question_type") == "multi_choice"
      yield Example(
        question,
        answer,
        images=[as_picture(row["image"], [path.parent])],
        options=options or listed_in(question, "A"),
        extra={"id": row.get("id"), "is_choice": is_choice},
        origin=origin,
      )
    except UserError as error:
      raise UserError(f"{origin}: {error}") from None


def _of_coco(path: Path) -> Iterator[Example]:
  coco, boxes = read_json(path), collections.defaultdict[int, list[Any]](list)
  try:
    names = {x["id"]: x["name"] for x in coco["categories"]}
    for box in coco["annotations"]:
      boxes[box["image_id"]].append(box | {"name": names[box["category_id"]]})
    folders = [path.parent, *sorted(x for x in path.parent.iterdir() if x.is_dir())]
    for image in coco["images"]:
      for question, answer in _questions(image, boxes[image["id"]], sorted(names.values())):
        picture = as_picture(image["file_name"], folders)
        yield Example(question, answer, images=[picture], origin=f"{path}, image {image['id']}")
  except (KeyError, TypeError) as error:
    raise UserError(f"{path} is not in COCO's format ({error!r}).") from None


def _questions(image: Any, boxes: list[Any], names: list[str]) -> Iterator[tuple[str, str]]:
  """Yields questions and answers on a present object, an absent one, a count, and left or right."""
  rng, least = random.Random(image["id"]), _LEAST_AREA * image["width"] * image["height"]
  by_name = {name: own for name in names if (own := [x for x in boxes if x["name"] == name])}
  clear = {
    name: own
    for name, own in by_name.items()
    if all(x["area"] >= least and not x.get("iscrowd") for x in own)
  }
  if not clear:
    return
  for pool, answer in ((list(clear), "yes"), ([x for x in names if x not in by_name], "no")):
    if pool:
      yield f"Is there any {rng.choice(pool)} in the image? Answer yes or no.", answer
  name = rng.choice(list(clear))
  yield f"Count each {name} in the image. How many are there?", str(len(clear[name]))
  alone = [(name, own[0]["bbox"]) for name, own in clear.items() if len(own) == 1]
  apart = [(a, b) for (a, x), (b, y) in itertools.permutations(alone, 2) if x[0] + x[2] < y[0]]
  if apart:
    side, pair = rng.choice(["left", "right"]), rng.choice(apart)
    a, b = pair if side == "left" else pair[::-1]
    yield f"Is the {a} to the left or to the right of the {b}?", side
