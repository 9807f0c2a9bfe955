"""Stored generations: JSON lines of {question, answer, responses: [text]}."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rl4reason.data.dataset import Dataset
from rl4reason.data.example import Example
from rl4reason.data.fields import FieldNames, look_up, make_plan, plain_name
from rl4reason.data.files import path_stem, read_rows
from rl4reason.data.formats import Row
from rl4reason.data.reader import ExampleReader
from rl4reason.data.values import as_text
from rl4reason.evaluation.comparable import config_beside
from rl4reason.rollouts.responses import Response
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import PathLike, absolute, as_path, in_bucket, local
from rl4reason.runtime.settings import flatten
from rl4reason.workdirs.kinds import EvalWorkdir
from rl4reason.workdirs.trained_with import REWARD_KEYS, held_out_reward

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Generations:
  """One problem with its sampled responses."""

  example: Example
  responses: Sequence[Response]  # Empty if the prompt was too long, or a server refused it.
  benchmark: str
  out_of_domain: bool = False
  # What a reward other than `CorrectAnswer` gave, since text alone would not let it grade again.
  # It has a list of `rewards`, of each of its `terms`, and if it tells, of which were `correct`.
  # If the grader failed on any response, `failed` says on which.
  scores: dict[str, Any] | None = None
  has_turns: bool = False  # Whether some response had several turns, whose replies are not stored.

  def as_row(self) -> dict[str, Any]:
    """Returns the line of responses.jsonl."""
    return {
      "format_version": FORMAT_VERSION,
      "benchmark": self.benchmark,
      **({"out_of_domain": True} if self.out_of_domain else {}),
      "question": self.example.question,
      "answer": self.example.answer,
      **self.example.details(),
      "responses": [response.text for response in self.responses],
      "finishes": [response.finish for response in self.responses],
      **({} if self.scores is None else {"scores": self.scores}),
      **({"has_turns": True} if any(len(x.turns) > 1 for x in self.responses) else {}),
    }


def have_failed(scores: Mapping[str, Any]) -> list[bool]:
  """Returns, from a row's stored scores, whether the grader failed on each response."""
  return scores.get("failed") or [False] * len(scores["rewards"])


def benchmark_name(source: str | os.PathLike[str]) -> str:
  """Names a file briefly: "gsm8k/test.jsonl" is "gsm8k", and "runs/a/responses.jsonl" is "a"."""
  path = Path(source)
  generic = ("test", "train", "valid", "validation", "dev", "data", "responses")
  return (path_stem(path) in generic and absolute(path).parent.name) or path_stem(absolute(path))


def distinct_names(sources: Sequence[PathLike]) -> list[str]:
  """Returns a short name for each path, or the path itself where two names would be the same."""
  short = list(map(benchmark_name, sources))
  return [
    os.fspath(x) if short.count(name) > 1 else name for x, name in zip(sources, short, strict=True)
  ]


def name_benchmarks(parts: Sequence[tuple[Any, Sequence[Example]]]) -> list[list[str]]:
  """Returns the benchmark of each example, given each source with its examples.

  A source whose rows name several values of `data_source` holds that many benchmarks.
  """
  paths = [source.path if isinstance(source, Dataset) else source for source, _ in parts]
  names = distinct_names([x if isinstance(x, str | os.PathLike) else "held_out" for x in paths])
  found: list[list[str]] = []
  for number, ((_, examples), name) in enumerate(zip(parts, names, strict=True), 1):
    taken = {benchmark for earlier in found for benchmark in earlier}
    own = [str(example.extra.get("data_source", name)) for example in examples]
    own = own if len(set(own)) > 1 else [name] * len(own)
    found.append([f"{x} ({number})" if x in taken else x for x in own])
  return found


def stored_grading(source: str | os.PathLike[str]) -> dict[str, Any]:
  """Returns the `reward.*` keys of the workdir that `source` is or lies in, if there is one."""
  config = config_beside(source)
  stored = flatten(config | {"reward": held_out_reward(config)})
  if stored.get("reward.class", "CorrectAnswer") != "CorrectAnswer":
    return {}  # Its rows hold their scores.
  if form := stored.get("judge.answer_format"):
    stored["reward.answer_format"] = form
  return {key: stored[key] for key in REWARD_KEYS if key in stored}


def read_generations(
  source: str | os.PathLike[str], *, needs_answer: bool = True
) -> Iterator[Generations]:
  """Yields the rows of a file of generations, or of an evaluation's workdir."""
  path = as_path(source)
  if in_bucket(path):
    with local(path) as copy:
      yield from read_generations(copy, needs_answer=needs_answer)
    return
  if path.is_dir():
    # Adaptive sampling would bias pass@k, so only a reader that does not grade takes its workdir.
    kinds = ("eval",) if needs_answer else ("eval", "consistency")
    workdir = EvalWorkdir(path)
    wanted, path = workdir.read_config(*kinds)["problems"], workdir.responses
    with path.open("rb") as file:
      if (stored := sum(line.endswith(b"\n") for line in file)) < wanted:
        raise UserError(
          f"{source} has responses to only {stored} of its {wanted} problems. "
          f"Run its command again to finish, or give {path.name} itself to grade those."
        )
  names, name = FieldNames(answer_field=None if needs_answer else ""), benchmark_name(path)
  for example, row in ExampleReader(_by_problem(read_rows(path)), names, needs_answer=needs_answer):
    if (version := row.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
      raise UserError(f"{example.origin} has format version {version!r:.20}. Upgrade rl4reason.")
    texts = look_up(row, "responses")
    if texts is None and isinstance(steps := look_up(row, "steps"), list):
      texts = [as_paragraphs(list(map(as_text, steps)))]
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
      raise UserError(f"{example.origin} needs 'responses', a list of texts, not {texts!r:.60}.")
    finishes = row.get("finishes")
    if not isinstance(finishes, list) or len(finishes) != len(texts):
      finishes = [None] * len(texts)
    responses = [Response(text, finish=end) for text, end in zip(texts, finishes, strict=True)]
    benchmark = as_text(row.get("benchmark") or row.get("data_source")) or name
    scores = row.get("scores") if "format_version" in row else None
    yield Generations(
      example,
      responses,
      benchmark,
      bool(row.get("out_of_domain")),
      scores,
      bool(row.get("has_turns")),
    )


def as_paragraphs(steps: Sequence[str]) -> str:
  """Returns a solution that is stored step by step as one text, with a paragraph for each step."""
  return "\n\n".join("\n".join(filter(str.strip, x.splitlines())) or "." for x in steps)


def as_sample(row: dict[str, Any]) -> dict[str, Any]:
  """Returns a row that has one `response`, or `completion`, with a list of `responses` instead."""
  keys = [key for name in ("response", "completion") for key in row if plain_name(key) == name]
  if not keys or look_up(row, "responses") is not None:
    return row
  finish = row.get("finish") or row.get("finish_reason")
  rest = {key: value for key, value in row.items() if key != keys[0]}
  return rest | {"responses": [row[keys[0]]], "finishes": [finish]}


def _by_problem(rows: Iterable[Row]) -> Iterator[Row]:
  """Joins rows of one sample each into a row for each problem. Other rows pass as they come."""
  problems: dict[str, Row] = {}
  for origin, given in rows:
    if (row := as_sample(given)) is given:
      yield origin, row
      continue
    row["responses"] = ["" if row["responses"][0] is None else as_text(row["responses"][0])]
    plan = make_plan(FieldNames(), tuple(row))
    roles = ("question", "preamble", "table", "history", "options", "images", "answer")
    keys = [key for role in roles for tier in plan[role] for key, _ in tier]
    key = repr([row.get(name) for name in (*keys, "benchmark", "data_source")])
    if (first := problems.setdefault(key, (origin, row))[1]) is not row:
      first["responses"] += row["responses"]
      first["finishes"] += row["finishes"]
  yield from problems.values()
