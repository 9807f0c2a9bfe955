"""Holds an evaluation's workdir and stores its rows, so that it resumes with the same inputs."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from rl4reason.data import version_1
from rl4reason.data.example import Example
from rl4reason.runtime import hosts
from rl4reason.runtime.files import PathLike, make_folder
from rl4reason.runtime.progress import progress_bar
from rl4reason.sampling.connection import ServerConfig, server_digests
from rl4reason.workdirs.identity import check_inputs, data_digest
from rl4reason.workdirs.jsonl import Log, Row, read_lines
from rl4reason.workdirs.kinds import EvalWorkdir, RhAucWorkdir
from rl4reason.workdirs.workdir import Workdir

_log = logging.getLogger(__name__)
_Folder = TypeVar("_Folder", EvalWorkdir, RhAucWorkdir)


@dataclasses.dataclass(frozen=True)
class Inputs:
  """Identifies an evaluation's model and problems by content, since files may move or change."""

  examples: Sequence[Example]
  model: PathLike
  checkpoint: Any = "latest"
  server: ServerConfig | None = None
  code: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Digests of the user's own.

  def digests(self) -> dict[str, str]:
    data = {"data": data_digest(list(self.examples)), **self.code}
    if self.server:
      return data | server_digests(self.server, str(self.model))
    from rl4reason.models.loading import weights_digest  # A server's client needs no JAX.

    return data | {"weights": weights_digest(self.model, self.checkpoint)}


@contextlib.contextmanager
def claim_evaluation(
  layout: type[_Folder],
  workdir: PathLike | None,
  described: dict[str, Any],
  inputs: Inputs,
  *,
  not_in_name: Sequence[str],
  may_change: Sequence[str],
  allow_edits: Sequence[str] = (),
) -> Iterator[tuple[_Folder, dict[str, Any]]]:
  """Yields the held workdir, and what its config.json is to hold.

  Args:
    layout: the class that names the run's files.
    workdir: the user's choice, or None for one under runs/ that is named for everything else.
    described: the settings, with their `kind`.
    inputs: the model and the examples.
    not_in_name: the top-level settings that do not lead to another default workdir.
    may_change: patterns of the dotted keys that may differ from the stored ones.
    allow_edits: the inputs that may differ from the stored ones.
  """
  digests = inputs.digests()
  # A server that is down lists no model, and its stored responses must still be found.
  naming = described | {"inputs": {k: x for k, x in digests.items() if k != "served_model"}}
  folder = layout(workdir) if workdir else layout.named_for(naming, not_in_name)
  with folder.locked():
    if "weights" in folder.stored_config():
      mark = version_1.weights_mark(inputs.model, inputs.checkpoint, is_served=bool(inputs.server))
      examples = version_1.examples_digest(inputs.examples)
      described = described | {"weights": mark, "examples": examples}
    folder.check_config(described, may_change)
    done = sum(1 for _ in read_lines(folder.responses))
    allowed = [*allow_edits, *["served_model"] * ("server" in allow_edits)]
    yield folder, described | check_inputs(folder, digests, allowed, done)


def store_rows(
  path: Path,
  count: int,
  rows_from: Callable[[int], Iterable[Row]],
  workdir: Workdir,
  described: Row | None = None,
) -> None:
  """Appends the rows that a JSON Lines file lacks. Every host calls it, and the primary writes.

  Args:
    path: the file, which need not exist yet.
    count: the number of problems.
    rows_from: yields the rows from a problem's index on. It is not called if none is missing.
    workdir: the held workdir that has the file.
    described: its config.json. Only settings that have given a row should bind the workdir, so
      this is written with the first.
  """
  hosts.on_primary(lambda: make_folder(path.parent))
  log = functools.cache(lambda: Log(path))
  if done := hosts.on_primary(lambda: log().count):
    _log.info("%s has the responses to %d of %d problems.", workdir.path, done, count)
  if done < count:
    rows = rows_from(done)
    _log.info("Storing responses in %s.", path)
    with progress_bar(done, count, "problem") as advance:
      for index, row in enumerate(rows, done):
        if described and index == done:
          workdir.write(workdir.write_config, described)
        workdir.write(lambda x: log().write(x), row)
        advance({})
  hosts.on_primary(lambda: log().close())
