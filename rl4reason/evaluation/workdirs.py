"""The files that training and evaluation write, besides those that every workdir has."""

from rl4reason.runtime.files import PathLike
from rl4reason.runtime.workdir import Workdir


class TrainWorkdir(Workdir):
  """The folder of a language-model training run."""

  def __init__(self, path: PathLike) -> None:
    super().__init__(path)
    self.samples = self.path / "samples.jsonl"
    self.plot = self.path / "reward.png"
    self.train_questions = self.path / "train_questions.txt"
    self.generations = self.path / "generations"
    self.rollouts = self.path / "rollouts.html"
