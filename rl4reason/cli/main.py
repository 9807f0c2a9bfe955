"""Picks the command, parses its flags, and turns a user's mistake into a short message."""

import itertools
import logging
import os
import re
import sys
import types
from collections.abc import Sequence
from typing import TextIO

from absl import flags
from absl import logging as absl_logging

import rl4reason
from rl4reason.cli import (
  configs,
  doctor,
  eval,
  export,
  generate,
  grade,
  inspect,
  plan,
  report,
  rollouts,
  select,
  serve,
  sweep,
  train,
)
from rl4reason.cli.flags.kinds import to_absl
from rl4reason.cli.papers import consistency, ml_master, rh_auc, robo2vlm
from rl4reason.runtime.errors import UserError, suggest
from rl4reason.runtime.files import FULL
from rl4reason.runtime.process import configure_process
from rl4reason.runtime.signals import stopping_on_sigterm

# Each module's docstring is its help. `flags()` returns its flags, and `run(args)` gets them as
# attributes. JAX is imported only inside those two, so that other commands start quickly.
_COMMANDS = {
  "train": train,
  "configs": configs,
  "sweep": sweep,
  "report": report,
  "rollouts": rollouts,
  "generate": generate,
  "serve": serve,
  "export": export,
  "inspect": inspect,
  "grade": grade,
  "eval": eval,
  "select": select,
  "consistency": consistency,
  "rh-auc": rh_auc,
  "robo2vlm": robo2vlm,
  "ml-master": ml_master,
  "plan": plan,
  "doctor": doctor,
}
_HELP = {"-h", "--help", "help"}
_KEY = "config."  # The prefix of the flags that override a key of the config.


def main(argv: Sequence[str] | None = None) -> int:
  """Runs a command line.

  Args:
    argv: the arguments after the program's name. None takes them from `sys.argv`.

  Returns:
    The exit status, which is 0 on success.
  """
  try:
    _dispatch(list(sys.argv[1:] if argv is None else argv))
  except BrokenPipeError:  # The program reading our output, such as `head`, has closed the pipe.
    _discard(sys.stdout)
    return 0
  except (UserError, OSError) as error:
    is_full = getattr(error, "errno", None) in FULL
    fix = ". What was saved is safe. Free some space, and run the same command." * is_full
    return _fail(f"error: {error}{fix}", 1)
  except MemoryError:
    return _fail("error: The command ran out of memory. What was saved is safe.", 1)
  except SystemExit as error:
    return _fail(f"error: Something called sys.exit({error.code!r}) before the work was done.", 1)
  except KeyboardInterrupt as stop:
    return _fail(str(stop) or "Interrupted.", getattr(stop, "exit_status", 130))
  return 0


def _fail(message: str, status: int) -> int:
  """Prints `message` if stderr is still open, and returns `status` in any case."""
  try:
    print(message, file=sys.stderr, flush=True)
  except OSError:
    _discard(sys.stderr)
  return status


def _discard(stream: TextIO) -> None:
  """Points a closed stream at the null device, or Python would fail to flush it when it exits."""
  os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _dispatch(args: list[str]) -> None:
  if args == ["--version"]:
    print(rl4reason.__version__)
    return
  if not args or args[0] in _HELP:
    print("usage: rl4reason COMMAND [--flag=value ...]\n")
    for name, module in _COMMANDS.items():
      print(f"  {name:13}{str(module.__doc__).splitlines()[0]}")
    print("\n`rl4reason COMMAND --help` shows a command's flags.")
    return
  if args[0] not in _COMMANDS:
    raise UserError(f"There is no command '{args[0]}'. {suggest(args[0], _COMMANDS)}")
  command = _COMMANDS[args[0]]
  configure_process()
  if {"-h", "--help"} & set(args):
    _print_help(command)
    return
  parsed = parse_command(command, args[1:])
  _log_to_stderr()
  _hide_repeated_save_errors()
  with stopping_on_sigterm():
    command.run(parsed)


def parse_command(command: types.ModuleType, args: Sequence[str]) -> types.SimpleNamespace:
  """Returns a command's flags as attributes, with `given`, `overrides` and `paths` added."""
  values = to_absl(command.flags())
  paths = _parse(list(args), values, takes_paths=hasattr(command, "TAKES_PATHS"))
  parsed = values.flag_values_dict()
  overrides = {x.removeprefix(_KEY): parsed.pop(x) for x in list(parsed) if x.startswith(_KEY)}
  named = {name.replace("-", "_"): value for name, value in parsed.items()}
  given = [name for name in parsed if values[name].present]
  return types.SimpleNamespace(**named, given=given, overrides=overrides, paths=paths)


def _print_help(command: types.ModuleType) -> None:
  # The formatter strips an example's indent from a docstring that has no other text.
  print(re.sub(r"(?m)^rl4reason ", "  rl4reason ", str(command.__doc__)))
  ungrouped = flags.FlagValues()  # absl would list each flag under its module.
  ungrouped.append_flag_values(to_absl(command.flags()))
  print(ungrouped.get_help())


def _parse(args: list[str], values: flags.FlagValues, *, takes_paths: bool) -> list[str]:
  """Parses a command's arguments into `values`, and returns those that are not flags."""
  values.set_gnu_getopt()
  try:
    words = _for_absl(values.read_flags_from_files(args), values, takes_paths)
    return values(["rl4reason", *words])[1:]
  except flags.UnrecognizedFlagError as error:
    name, known = f"--{error.flagname}", (f"--{x}" for x in values)
    raise UserError(f"There is no flag '{name}'. {suggest(name, known)}") from None
  except (flags.Error, ValueError) as error:
    if missing := re.findall(r"--(\S+) must have a value other than None", str(error)):
      # absl adds a second line to the help of a flag that may be repeated.
      lines = [f"--{x} is required. " + values[x].help.split(";\n")[0] for x in missing]
      raise UserError("\n".join(lines)) from None
    raise UserError(str(error).removeprefix("ERROR:: ")) from None


def _for_absl(args: list[str], values: flags.FlagValues, takes_paths: bool) -> list[str]:
  """Returns `args` as absl needs them, and defines a flag in `values` for each --config.KEY.

  absl has one spelling of a flag and one word for its value. We also accept --model_path for
  --model-path, and `--use-gpus 0 1`.
  """
  booleans = {f"{no}{name}" for name in values if values[name].boolean for no in ("", "no")}
  words, is_value = list[str](), False
  for arg, following in itertools.pairwise([*args, "--"]):
    if arg.startswith("--") and arg != "--":
      name, equals, value = arg[2:].partition("=")
      is_key = name.startswith(_KEY) and "config" in values
      name = name.replace("-", "_") if is_key else name.replace("_", "-")
      if is_key and name not in values:
        flags.DEFINE_string(name, None, "Sets this key of the config.", values)
      is_value = not equals and name not in booleans
      # absl would take the next flag as the value, as in `--workdir $UNSET --config.steps=5`.
      if is_value and name in values and following.startswith("--"):
        raise UserError(f"--{name} needs a value.")
      words.append(f"--{name}{equals}{value}")
    elif is_value or takes_paths:
      words.append(arg)
      is_value = False
    elif arg.isdecimal() and words[-2:-1] == ["--use-gpus"]:
      words[-1] += f",{arg}"
    else:
      raise UserError(f"Unexpected argument '{arg}'. Write flags as --name=value.")
  return words


def _log_to_stderr() -> None:
  logger = logging.getLogger("rl4reason")
  logger.handlers = [logging.StreamHandler(sys.stderr)]
  logger.propagate = False
  logger.setLevel(logging.INFO)


def _hide_repeated_save_errors() -> None:
  """Hides the dozens of tracebacks that Orbax's threads print when a save fails.

  The same error also reaches the main thread, which reports it once.
  """

  def hook(unraisable: "sys.UnraisableHookArgs") -> None:
    if str(unraisable.exc_value) != "Event loop is closed":  # TensorStore outlives Orbax's loop.
      sys.__unraisablehook__(unraisable)

  sys.unraisablehook = hook
  absl_logging.get_absl_logger().addFilter(lambda x: not (x.exc_info and "orbax" in x.pathname))
