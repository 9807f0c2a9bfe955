"""Picks the command, parses its flags, and turns a user's mistake into a short message."""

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
  consistency,
  eval,
  export,
  generate,
  grade,
  inspect,
  ml_master,
  plan,
  report,
  rh_auc,
  robo2vlm,
  sweep,
  train,
)
from rl4reason.runtime.errors import UserError, suggest
from rl4reason.runtime.files import FULL
from rl4reason.runtime.process import configure_process

# Each has `define_flags` and `run`, and imports JAX only inside `run`.
_COMMANDS = {
  "train": train,
  "configs": configs,
  "sweep": sweep,
  "report": report,
  "generate": generate,
  "export": export,
  "inspect": inspect,
  "grade": grade,
  "eval": eval,
  "consistency": consistency,
  "rh-auc": rh_auc,
  "robo2vlm": robo2vlm,
  "ml-master": ml_master,
  "plan": plan,
}
_HELP = {"-h", "--help", "help"}


def main(argv: Sequence[str] | None = None) -> int:
  """Runs a command line, and returns its exit status."""
  try:
    _dispatch(list(sys.argv[1:] if argv is None else argv))
  except BrokenPipeError:  # The reader of the results, such as `head`, has had enough.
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
  command, values = _COMMANDS[args[0]], flags.FlagValues()
  command.define_flags(values)
  if {"-h", "--help"} & set(args):
    # The formatter strips an example's indent from a docstring that has no other text.
    print(re.sub(r"(?m)^rl4reason ", "  rl4reason ", str(command.__doc__)))
    for name in values:
      flag = values[name]
      text = flag.help.partition(";\n")[0]  # absl adds a line to those that may be repeated.
      default = "" if flag.default in (None, [], "") else f" (default: {flag.default})"
      print(f"  --{name:19} {text}{default}")
    return
  paths: list[str] = []
  overrides = _parse(args[1:], values, paths if hasattr(command, "TAKES_PATHS") else None)
  configure_process()
  _log_to_stderr()
  _hush_echoes()
  named = {name.replace("-", "_"): value for name, value in values.flag_values_dict().items()}
  given = [name for name in values if values[name].present]
  command.run(types.SimpleNamespace(**named, given=given, overrides=overrides, paths=paths))


def _parse(args: list[str], values: flags.FlagValues, paths: list[str] | None) -> dict[str, str]:
  """Fills `values` from `--flag=value` or `--flag value`, and returns the `--config.KEY` ones.

  Other arguments go to `paths`, if the command takes any.
  """
  overrides, plain = {}, []
  while args:
    arg = args.pop(0)
    if not arg.startswith("--"):
      if paths is None:
        raise UserError(f"Unexpected argument '{arg}'. Write flags as --name=value.")
      paths.append(arg)
      continue
    name, equals, value = arg[2:].partition("=")
    is_override = name.startswith("config.") and "config" in values
    name = name.replace("-", "_") if is_override else name.replace("_", "-")
    if not is_override and name not in values:
      raise UserError(
        f"There is no flag '--{name}'. {suggest(f'--{name}', (f'--{n}' for n in values))}"
      )
    if not equals:
      if not args or args[0].startswith("--"):
        raise UserError(f"--{name} needs a value.")
      value = args.pop(0)
      while name == "use-gpus" and args and args[0].isdecimal():  # As argparse takes a list.
        value += f",{args.pop(0)}"
    if is_override:
      overrides[name.removeprefix("config.")] = value
    else:
      plain.append(f"--{name}={value}")
  try:
    values(["rl4reason", *plain])
  except flags.Error as error:
    raise UserError(str(error)) from None
  return overrides


def _log_to_stderr() -> None:
  logger = logging.getLogger("rl4reason")
  logger.handlers = [logging.StreamHandler(sys.stderr)]
  logger.propagate = False
  logger.setLevel(logging.INFO)


def _hush_echoes() -> None:
  """When a save fails, its threads print dozens of tracebacks beside the error that reaches us."""

  def hook(unraisable: "sys.UnraisableHookArgs") -> None:
    if str(unraisable.exc_value) != "Event loop is closed":  # TensorStore outlives Orbax's loop.
      sys.__unraisablehook__(unraisable)

  sys.unraisablehook = hook
  absl_logging.get_absl_logger().addFilter(lambda x: not (x.exc_info and "orbax" in x.pathname))
