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


class EvalWorkdir(Workdir):
  """The folder of an `eval` or `consistency` run."""

  def __init__(self, path: PathLike) -> None:
    super().__init__(path)
    self.responses = self.path / "responses.jsonl"
    self.pass_plot = self.path / "pass_at_k.png"


class RhAucWorkdir(Workdir):
  """The folder of an `rh-auc` run."""

  def __init__(self, path: PathLike) -> None:
    super().__init__(path)
    self.responses = self.path / "responses.jsonl"
    self.rh_auc_plot = self.path / "rh_auc.png"
    self.attention = self.path / "attention.json"
    self.attention_plot = self.path / "attention.png"
