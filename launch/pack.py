"""Checks a config and its data, and packs all that its job needs for another machine.

python -m launch.pack --archive=FILE -- --config=mine.py
"""

import contextlib
import io
import json
import os
import sys
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from absl import app, flags

from launch import agent
from launch.project import is_safe, project_files
from launch.wheel import installed_wheel
from rl4reason.cli import train
from rl4reason.cli.flags import config_from
from rl4reason.cli.main import parse_command
from rl4reason.devices import hardware
from rl4reason.runtime.errors import UserError, abridge

_ARCHIVE = flags.DEFINE_string("archive", None, "The file to write. Without it, only check.")
_PROJECT = flags.DEFINE_bool("project", True, "Pack the project, and not only the library.")
_SEND_DATA = flags.DEFINE_bool("send_data", True, "Check and pack the config's data and model.")
_ENV = flags.DEFINE_list("env", [], "The names of more environment variables to pack.")

_OUTSIDE = agent.STATE / "inputs"  # Where files from outside the project go, by their whole path.


def main(argv: list[str]) -> None:
  os.environ["JAX_PLATFORMS"] = "cpu"  # This machine's own accelerator has no part in the job.
  from rl4reason.experiments.kinds import check, check_inputs

  args = parse_command(train, argv[1:])
  with _files_read() as read:
    config = config_from(args)
    check(config, args.overrides)
    if _SEND_DATA.value:
      check_inputs(config)
  named = _named_paths(config) if _SEND_DATA.value else {}
  if args.config.endswith(".py"):
    named["config"] = args.config
  if missing := [name for name in _ENV.value if name not in os.environ]:
    raise UserError(f"--env names {missing[0]}, which is not set here.")
  if not _ARCHIVE.value:
    return

  wheel, content = installed_wheel()
  with tarfile.open(_ARCHIVE.value, "w:gz", compresslevel=1, dereference=True) as archive:
    os.chmod(_ARCHIVE.value, 0o600)
    _add_bytes(archive, wheel, content)
    for script in (agent, hardware):
      archive.add(str(script.__file__), agent.STATE / Path(str(script.__file__)).name)
    if _PROJECT.value:
      job = {"flags": _add_project(archive, named, read), "environment": _environment(config)}
      _add_bytes(archive, "job.json", json.dumps(job).encode())
    elif Path("requirements.txt").exists():
      archive.add("requirements.txt")


def _named_paths(config: Any) -> dict[str, str]:
  """Returns the local files and folders that the config's own keys name, by their flags."""
  if not hasattr(config, "data"):
    return {}
  named = {f"config.data.{key}.path": getattr(config.data, key) for key in ("train", "eval")}
  named = {flag: getattr(source, "path", source) for flag, source in named.items()}
  named["config.model.path"] = config.model.path
  paths = {flag: os.fspath(x) for flag, x in named.items() if isinstance(x, str | os.PathLike)}
  model = paths.get("config.model.path", "")
  if model.startswith((".", "/", "~")) and not os.path.isdir(os.path.expanduser(model)):
    raise UserError(f"model.path: There is no folder {model}.")
  return {flag: path for flag, path in paths.items() if os.path.exists(os.path.expanduser(path))}


def _add_project(
  archive: tarfile.TarFile, named: dict[str, str], read: Sequence[Path]
) -> list[str]:
  """Packs the project and its inputs, and returns the flags that point at those that moved."""
  files, held_back = project_files()
  places = {_whole(path): path for path in files}
  inputs = {flag: _whole(path) for flag, path in named.items()}
  # Images lie beside their data file, and a config file's own modules beside it.
  roots = [Path.cwd(), *(path.parent for path in inputs.values())]
  installed = Path(sys.prefix), Path(sys.base_prefix), Path(hardware.__file__).parents[1]
  for path in read:
    root = next((root for root in roots if path.is_relative_to(root)), None)
    is_input = root and path.is_file() and not any(map(path.is_relative_to, installed))
    if root and is_input and path.suffix != ".pyc":
      with contextlib.chdir(root):
        is_sent = is_safe(path.relative_to(root))
      places |= {path: _place(path)} if is_sent else {}
  places |= {path: _place(path) for path in inputs.values()}
  for path, place in places.items():
    archive.add(path, place, filter=lambda x: None if "/.env" in f"/{x.name}" else x)
  if held_back := [path for path in held_back if _whole(path) not in places]:
    names = abridge(map(str, held_back), 10)
    print(f"Not sent ({len(held_back)}): {names}. `git add` a file to send it.", file=sys.stderr)
  moved = [flag for flag, path in inputs.items() if _place(path) != Path(named[flag])]
  return [f"--{flag}={_place(inputs[flag])}" for flag in moved]


def _environment(config: Any) -> dict[str, str]:
  """Returns the variables that were asked for, and the tokens that this config has a use for."""
  model = getattr(getattr(config, "model", None), "path", None)
  names = [*_ENV.value, *(["WANDB_API_KEY"] if config.logging.wandb else [])]
  values = {name: os.environ[name] for name in names if name in os.environ}
  if model and not os.path.isdir(os.path.expanduser(model)):
    import huggingface_hub

    # That of HF_TOKEN, or else the one that `hf auth login` has stored.
    values |= {"HF_TOKEN": token} if (token := huggingface_hub.get_token()) else {}
  if values:
    print(f"Sending {', '.join(values)}.", file=sys.stderr)
  return values


def _whole(path: str | Path) -> Path:
  return Path(os.path.abspath(os.path.expanduser(path)))


def _place(path: Path) -> Path:
  """Returns where a file goes in the job's folder."""
  if path.is_relative_to(Path.cwd()):
    return path.relative_to(Path.cwd())
  return _OUTSIDE / path.relative_to("/")


def _add_bytes(archive: tarfile.TarFile, name: str, content: bytes) -> None:
  entry = tarfile.TarInfo(str(agent.STATE / name))
  entry.size, entry.mode = len(content), 0o600
  archive.addfile(entry, io.BytesIO(content))


@contextlib.contextmanager
def _files_read() -> Iterator[list[Path]]:
  """Yields a list that, after the block, holds every file that the block opened or imported.

  A config may load its data with any code, so only watching it finds all the files.
  """
  opened, paths, modules = set[Any](), list[Path](), set(sys.modules)
  sys.addaudithook(lambda event, args: opened.add(args[0]) if event == "open" else None)
  yield paths
  names = [
    *opened,
    *(vars(x).get("__file__") for key, x in list(sys.modules.items()) if key not in modules),
  ]
  paths += sorted(
    {_whole(os.fsdecode(x)) for x in names if isinstance(x, str | bytes | os.PathLike)}
  )


if __name__ == "__main__":
  try:
    app.run(main)
  except UserError as error:
    sys.exit(f"error: {error}")
