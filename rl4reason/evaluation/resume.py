"""Finds and holds an evaluation's workdir, so that stored responses serve only their own inputs."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from rl4reason.data.example import Example, version_1_digest
from rl4reason.runtime import settings
from rl4reason.runtime.files import PathLike, as_path
from rl4reason.sampling.connection import ServerConfig, server_digests
from rl4reason.workdirs.identity import check_inputs, data_digest
from rl4reason.workdirs.jsonl import read_lines
from rl4reason.workdirs.kinds import EvalWorkdir, RhAucWorkdir
from rl4reason.workdirs.workdir import Workdir

_SAMPLED_BYTES = 2**16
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

  def version_1_marks(self) -> dict[str, str]:
    """Returns the keys by which a config.json without `inputs` knows them."""
    weights = f"{self.model} on a server" if self.server else self._version_1_weights()
    return {"weights": weights, "examples": version_1_digest(self.examples)}

  def _version_1_weights(self) -> str:
    folder = as_path(self.model)
    if not folder.is_dir():
      return str(self.model)
    if (run := Workdir(folder)).exists():
      from rl4reason.workdirs.checkpoints import Checkpoints

      settled = {name: x for name, x in run.read_config("train").items() if name != "steps"}
      step = Checkpoints(run.checkpoints).find(self.checkpoint)
      return f"step {step} of {settings.digest(settled)}"
    mark = hashlib.sha256()
    for path in sorted(folder.glob("*.safetensors")):
      with path.open("rb") as file:
        for place in range(64):
          file.seek(path.stat().st_size * place // 64)
          mark.update(file.read(_SAMPLED_BYTES))
    return mark.hexdigest()[:16]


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
      described = described | inputs.version_1_marks()
    folder.check_config(described, may_change)
    done = sum(1 for _ in read_lines(folder.responses))
    allowed = [*allow_edits, *["served_model"] * ("server" in allow_edits)]
    yield folder, described | check_inputs(folder, digests, allowed, done)
