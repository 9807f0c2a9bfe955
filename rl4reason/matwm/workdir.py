"""The files that MATWM's training writes, besides those that every workdir has."""

from rl4reason.runtime.files import PathLike
from rl4reason.workdirs.workdir import Workdir


class MatwmWorkdir(Workdir):
  """The folder of a MATWM training run."""

  def __init__(self, path: PathLike) -> None:
    super().__init__(path)
    self.plot = self.path / "reward.png"
    self.film = self.path / "team.gif"
    self.forecast = self.path / "imagined.png"
