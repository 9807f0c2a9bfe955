"""Measures pass@k: samples, stores and grades responses, and prints a table or, piped, JSON.

  rl4reason eval --model-path=MODEL --eval-dataset=math500/test.jsonl --k=16 --template=math
  rl4reason eval --config=mine.py --model-path=runs/mine --k=8
  rl4reason eval --responses=runs/after --against=runs/before --plot=pass_at_k.png
  rl4reason eval --model-path=runs/matwm --episodes=100    # Plays a saved MATWM team.

Running the same command again resumes it. With the same --workdir and a larger --k, it samples
only the responses that are new.
"""

import dataclasses
import json
import os
from collections.abc import Sequence
from typing import Any, Literal

import rl4reason
from rl4reason.cli import flags as shared
from rl4reason.cli.flags import eval_config_from, paths_in, run_flags
from rl4reason.cli.flags.kinds import Flag, Flags
from rl4reason.cli.flags.terminal import is_terminal, print_evaluation
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.settings import Count
from rl4reason.workdirs.workdir import Workdir

_WITH_RESPONSES = (
  *("responses", "against", "pair-unlike", "k", "plot"),
  *("answer-format", "tolerance", "answer-rule"),
)
_WITH_A_TEAM = ("model-path", "config", "episodes", "seed", "checkpoint")


def flags() -> Flags:
  return {
    "config": Flag("A training config, whose prompt, reward, environment and held-out data count."),
    "ood-dataset": Flag("An out-of-domain benchmark. These are averaged apart.", Sequence[str]),
    "responses": Flag(
      "Grades this file's or workdir's responses, and samples none.", Sequence[str]
    ),
    "against": Flag(
      "A baseline run's stored responses. Reports the paired difference from it, and the problems "
      "gained and lost. Its prompt, limits and sampling are the defaults.",
      Sequence[str],
    ),
    "pair-unlike": shared.PAIR_UNLIKE,
    "k": Flag("The number of responses to a problem (default: 1, or all that are stored).", Count),
    "plot": Flag("Draws the pass@k curves of all the runs in this image file."),
    "answer-rule": Flag(
      "Also reports the accuracy of the answer that this rule of `consistency` picks.",
      Literal["checked", "structure"],
    ),
    "train-dataset": Flag("The training set. Warns of evaluation questions that also occur in it."),
    "episodes": Flag("How many episodes a MATWM team plays (default: as after training).", Count),
    **shared.grading_flags(),
    **run_flags(),
  }


def run(args: Any) -> None:
  reward = shared.reward_from(args)
  if _is_a_team(args.model_path):
    results = _play_team(args)
  elif args.episodes:
    raise UserError("--episodes needs the workdir of a MATWM run as --model-path.")
  elif args.responses:
    if given := [name for name in args.given if name not in _WITH_RESPONSES]:
      raise UserError(f"--responses grades stored text, so --{given[0]} has no meaning with it.")
    results = rl4reason.evaluate_stored(
      paths_in(args.responses),
      reward,
      k=args.k,
      against=paths_in(args.against),
      plot=args.plot,
      answer_rule=args.answer_rule,
      pair_unlike=args.pair_unlike,
    )
  elif args.config or (args.model_path and args.eval_dataset):
    config = eval_config_from(args)
    config.out_of_domain = [shared.dataset_from(args, path) for path in paths_in(args.ood_dataset)]
    config.reward, config.answer_rule = reward, args.answer_rule
    config.train_data = args.train_dataset
    if training := shared.config_from(args):
      _follow_training(config, training, args)
    results = rl4reason.evaluate(
      config,
      args.workdir,
      against=paths_in(args.against),
      plot=args.plot,
      pair_unlike=args.pair_unlike,
    )
  else:
    raise UserError("Give --model-path and --eval-dataset, or --responses, or --config.")
  if is_terminal():
    print_evaluation(results)
  else:
    print(json.dumps(results))


def _is_a_team(path: str | None) -> bool:
  return bool(path) and Workdir(str(path)).stored_config().get("kind") == "matwm"


def _play_team(args: Any) -> dict[str, Any]:
  if others := [name for name in args.given if name not in _WITH_A_TEAM]:
    raise UserError(f"{args.model_path} holds a MATWM team, so --{others[0]} has no meaning.")
  config = shared.config_from(args)
  if config is not None and not isinstance(config, rl4reason.MatwmConfig):
    raise UserError(f"{args.model_path} holds a MATWM team, so --config must be a MatwmConfig.")
  options = shared.given(episodes=args.episodes, seed=args.seed, checkpoint=args.checkpoint)
  return rl4reason.evaluate_team(args.model_path, env=config.env if config else None, **options)


def _follow_training(config: Any, training: Any, args: Any) -> None:
  """Fills in from a training config all that the flags leave open."""
  if not isinstance(training, rl4reason.Config):
    raise UserError("--config must be that of a language model.")
  if not config.model:
    config.model, config.quantise = training.model.path, config.quantise or training.model.quantise
  if not config.datasets and (held_out := training.data.eval) is not None:
    is_mix = isinstance(held_out, list | tuple) and all(
      isinstance(x, str | os.PathLike | rl4reason.Dataset) for x in held_out
    )
    sources: Any = held_out if is_mix else [held_out]
    config.datasets = [_with_data_flags(source, args) for source in sources]
  if not config.model or not config.datasets:
    raise UserError(
      "The config names no model or no data.eval. Add --model-path or --eval-dataset."
    )
  if not {"answer-format", "tolerance"} & set(args.given):
    config.reward = training.held_out_reward
  config.environment, config.agent = training.environment, training.agent
  config.image_tokens = config.image_tokens or training.model.image_tokens
  given: dict[str, Any] = {
    x: getattr(args, x) for x in ("template", "system", "instruction", "prefill") if x in args.given
  }
  given.setdefault("template", str(training.prompt.template))  # It then counts as chosen.
  config.prompt = dataclasses.replace(training.prompt, **given)
  own, sampling = training.sampling, config.sampling
  sampling.max_new_tokens, sampling.stop = (
    args.max_tokens or own.max_new_tokens,
    args.stop or own.stop,
  )
  for name in ("max_turn_tokens", "max_observation_tokens", "max_concurrent", "call_seconds"):
    setattr(sampling, name, getattr(own, name))


def _with_data_flags(source: Any, args: Any) -> Any:
  """Returns a config's data set with any flags, such as --limit, applied."""
  flagged = shared.dataset_from(args, "")
  names = [x.name for x in dataclasses.fields(flagged) if x.name.replace("_", "-") in args.given]
  if isinstance(source, str | os.PathLike | rl4reason.Dataset):
    dataset = source if isinstance(source, rl4reason.Dataset) else rl4reason.Dataset(source)
    return dataclasses.replace(dataset, **{name: getattr(flagged, name) for name in names})
  if set(names) - {"limit"}:
    raise UserError("The config's data.eval is not a file, so only --limit applies to it.")
  return rl4reason.load_examples(source, keep_unanswered=True)[: args.limit]
