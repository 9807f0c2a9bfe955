"""The files that Robo2VLM writes, besides those that every workdir has."""

from rl4reason.runtime.files import PathLike
from rl4reason.workdirs.workdir import Workdir


class QuestionsWorkdir(Workdir):
  """The output folder of Robo2VLM. Its Parquet files are named for the source's splits."""

  def __init__(self, path: PathLike) -> None:
    super().__init__(path)
    self.episodes = self.path / "episodes.jsonl"
    self.contact_sheet = self.path / "contact_sheet.png"
    self.tfds = self.path / "tfds"
