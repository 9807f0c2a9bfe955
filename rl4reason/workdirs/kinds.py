"""The files that each kind of run writes, besides those that every workdir has."""

import re
from pathlib import Path

from rl4reason.runtime.files import PathLike
from rl4reason.workdirs.workdir import Workdir


class TrainWorkdir(Workdir):
  """The folder of a language-model training run."""

  def __init__(self, path: PathLike) -> None:
    super().__init__(path)
    self.samples = self.path / "samples.jsonl"
    self.plot = self.path / "reward.png"
    self.train_questions = self.path / "train_questions.txt"
    self.generations = self.path / "generations"
    self.rollouts_page = self.path / "rollouts.html"
    self.rollouts = self.path / "rollouts"
    self.attempts = self.path / "attempts.jsonl"
    self.held_out = self.path / "held_out"

  def rollouts_at(self, step: int) -> Path:
    """Returns the file for the groups that a training step sampled."""
    return self.rollouts / f"{step}.jsonl.gz"

  def held_out_at(self, step: int) -> Path:
    """Returns the file for the held-out responses of the evaluation at a step."""
    return self.held_out / f"{step}.jsonl"


class EvalWorkdir(Workdir):
  """The folder of an `eval` or `consistency` run."""

  def __init__(self, path: PathLike) -> None:
    super().__init__(path)
    self.responses = self.path / "responses.jsonl"
    self.extended_responses = self.path / "responses.extended.jsonl"
    self.pass_plot = self.path / "pass_at_k.png"


class RhAucWorkdir(Workdir):
  """The folder of an `rh-auc` run."""

  def __init__(self, path: PathLike) -> None:
    super().__init__(path)
    self.responses = self.path / "responses.jsonl"
    self.rh_auc_plot = self.path / "rh_auc.png"
    self.attention = self.path / "attention.json"
    self.attention_plot = self.path / "attention.png"


def files_by_step(folder: Path) -> dict[int, Path]:
  """Returns the files of a training workdir's `rollouts` or `held_out` folder, in step order."""
  matches = ((re.fullmatch(r"([0-9]+)\.jsonl(\.gz)?", x.name), x) for x in folder.glob("*"))
  return dict(sorted((int(match[1]), path) for match, path in matches if match))


class SearchWorkdir(Workdir):
  """The folder of an ML-Master search."""

  def __init__(self, path: PathLike) -> None:
    super().__init__(path)
    self.journal = self.path / "journal.jsonl"
    self.submissions = self.path / "submissions"
    self.predictions = self.path / "predictions"  # Each working node's, for the validation rows.
    self.submission = self.path / "submission.csv"
    self.solution = self.path / "solution.py"
    self.tree_page = self.path / "tree.html"


class QuestionsWorkdir(Workdir):
  """The output folder of Robo2VLM. Its Parquet files are named for the source's splits."""

  def __init__(self, path: PathLike) -> None:
    super().__init__(path)
    self.episodes = self.path / "episodes.jsonl"
    self.contact_sheet = self.path / "contact_sheet.png"
    self.tfds = self.path / "tfds"


class MatwmWorkdir(Workdir):
  """The folder of a MATWM training run."""

  def __init__(self, path: PathLike) -> None:
    super().__init__(path)
    self.plot = self.path / "reward.png"
    self.film = self.path / "team.gif"
    self.forecast = self.path / "imagined.png"
