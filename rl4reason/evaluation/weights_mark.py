"""Tells one model's weights from another's without reading them all."""

import hashlib
from typing import Literal

from rl4reason.runtime import settings
from rl4reason.runtime.files import PathLike, as_path
from rl4reason.runtime.workdir import Workdir

_SAMPLED_BYTES = 2**16


def weights_mark(model: PathLike, checkpoint: Literal["latest", "best"] = "latest") -> str:
  """Changes when the weights do. A hub's model is known by its name."""
  folder = as_path(model)
  if not folder.is_dir():
    return str(model)
  if (run := Workdir(folder)).exists():
    from rl4reason.runtime.checkpoints import Checkpoints

    settled = {name: x for name, x in run.read_config("train").items() if name != "steps"}
    step = Checkpoints(run.checkpoints).find(checkpoint)
    return f"step {step} of {settings.digest(settled)}"
  mark = hashlib.sha256()
  for path in sorted(folder.glob("*.safetensors")):
    with path.open("rb") as file:
      for place in range(64):
        file.seek(path.stat().st_size * place // 64)
        mark.update(file.read(_SAMPLED_BYTES))
  return mark.hexdigest()[:16]
