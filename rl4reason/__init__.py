"""Teach language models to reason with reinforcement learning, in JAX.

The names below are the public API; every submodule is private. They are imported on first use,
so that the command line can answer without loading JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
  from rl4reason.data.dataset import Dataset as Dataset
  from rl4reason.data.example import Example as Example
  from rl4reason.data.example import Turn as Turn
  from rl4reason.evaluation.regrade import evaluate_stored as evaluate_stored
  from rl4reason.evaluation.report import report as report
  from rl4reason.evaluation.rh_auc.metric import rh_auc as rh_auc
  from rl4reason.evaluation.rh_auc.run import RhAucConfig as RhAucConfig
  from rl4reason.evaluation.rh_auc.run import evaluate_rh_auc as evaluate_rh_auc
  from rl4reason.evaluation.run import EvalConfig as EvalConfig
  from rl4reason.evaluation.run import evaluate as evaluate
  from rl4reason.experiments.config_files import load_config as load_config
  from rl4reason.experiments.kinds import train as train
  from rl4reason.ml_master.run import MlMasterConfig as MlMasterConfig
  from rl4reason.ml_master.run import run_ml_master as run_ml_master
  from rl4reason.models.loading import export as export
  from rl4reason.models.loading import load_model as load_model
  from rl4reason.rewards.answers import CorrectAnswer as CorrectAnswer
  from rl4reason.rewards.consistency.analysis import Consistency as Consistency
  from rl4reason.rewards.partial_credit import PartialCredit as PartialCredit
  from rl4reason.rewards.programs import ProgramAnswer as ProgramAnswer
  from rl4reason.rewards.scoring import GroupReward as GroupReward
  from rl4reason.rewards.tags import TagFormat as TagFormat
  from rl4reason.robo2vlm.run import Robo2VlmConfig as Robo2VlmConfig
  from rl4reason.robo2vlm.run import run_robo2vlm as run_robo2vlm
  from rl4reason.rollouts.responses import Response as Response
  from rl4reason.runtime.errors import UserError as UserError
  from rl4reason.sampling.environments import Environment as Environment
  from rl4reason.sampling.generation import generate as generate
  from rl4reason.tasks.countdown import Countdown as Countdown
  from rl4reason.tasks.drawing.environment import Drawing as Drawing
  from rl4reason.tasks.drawing.mazes import Mazes as Mazes
  from rl4reason.tasks.drawing.reward import DrawingReward as DrawingReward
  from rl4reason.tasks.drawing.scenes import Scenes as Scenes
  from rl4reason.tasks.driving.drivelm import DriveLm as DriveLm
  from rl4reason.tasks.driving.nuscenes import NuScenes as NuScenes
  from rl4reason.tasks.driving.reward import DrivingReward as DrivingReward
  from rl4reason.tasks.driving.roads import Roads as Roads
  from rl4reason.tasks.gsm8k import JoinedAnswers as JoinedAnswers
  from rl4reason.tasks.gym import ReasoningGym as ReasoningGym
  from rl4reason.tasks.parity import Parity as Parity
  from rl4reason.tasks.sources import load_examples as load_examples
  from rl4reason.training.config import Config as Config
  from rl4reason.training.config import Stage as Stage
  from rl4reason.training.guide import Guide as Guide
  from rl4reason.training.guides.adaback import AdaBack as AdaBack
  from rl4reason.training.guides.bread import Bread as Bread
  from rl4reason.training.guides.luffy import Luffy as Luffy
  from rl4reason.training.guides.reverse_curriculum import ReverseCurriculum as ReverseCurriculum
  from rl4reason.training.objectives import Objective as Objective
  from rl4reason.world_model.config import MatwmConfig as MatwmConfig
  from rl4reason.world_model.team import load_team as load_team

__version__ = "0.1.0"

_HOMES = {
  "AdaBack": "training.guides.adaback",
  "Bread": "training.guides.bread",
  "Config": "training.config",
  "Consistency": "rewards.consistency.analysis",
  "CorrectAnswer": "rewards.answers",
  "Countdown": "tasks.countdown",
  "Dataset": "data.dataset",
  "Drawing": "tasks.drawing.environment",
  "DrawingReward": "tasks.drawing.reward",
  "DriveLm": "tasks.driving.drivelm",
  "DrivingReward": "tasks.driving.reward",
  "Environment": "sampling.environments",
  "EvalConfig": "evaluation.run",
  "Example": "data.example",
  "GroupReward": "rewards.scoring",
  "Guide": "training.guide",
  "JoinedAnswers": "tasks.gsm8k",
  "Luffy": "training.guides.luffy",
  "MatwmConfig": "world_model.config",
  "Mazes": "tasks.drawing.mazes",
  "MlMasterConfig": "ml_master.run",
  "NuScenes": "tasks.driving.nuscenes",
  "Objective": "training.objectives",
  "Parity": "tasks.parity",
  "PartialCredit": "rewards.partial_credit",
  "ProgramAnswer": "rewards.programs",
  "ReasoningGym": "tasks.gym",
  "Response": "rollouts.responses",
  "ReverseCurriculum": "training.guides.reverse_curriculum",
  "RhAucConfig": "evaluation.rh_auc.run",
  "Roads": "tasks.driving.roads",
  "Robo2VlmConfig": "robo2vlm.run",
  "Scenes": "tasks.drawing.scenes",
  "Stage": "training.config",
  "TagFormat": "rewards.tags",
  "Turn": "data.example",
  "UserError": "runtime.errors",
  "evaluate": "evaluation.run",
  "evaluate_rh_auc": "evaluation.rh_auc.run",
  "evaluate_stored": "evaluation.regrade",
  "export": "models.loading",
  "generate": "sampling.generation",
  "load_config": "experiments.config_files",
  "load_examples": "tasks.sources",
  "load_model": "models.loading",
  "load_team": "world_model.team",
  "report": "evaluation.report",
  "rh_auc": "evaluation.rh_auc.metric",
  "run_ml_master": "ml_master.run",
  "run_robo2vlm": "robo2vlm.run",
  "train": "experiments.kinds",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
  if name not in _HOMES:
    raise AttributeError(f"module 'rl4reason' has no attribute '{name}'")
  return getattr(importlib.import_module(f"rl4reason.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
  return __all__
