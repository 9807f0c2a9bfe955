"""Every loop under kills, a hang-up, a closed pipe, a full disk, and damaged files.

After each fault the same command runs again, and must end with what an undisturbed run stores.
Run it in a mount namespace of its own, as `make bench-faults` does: the full disk is a small tmpfs.
"""

import contextlib
import dataclasses
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from absl import app, flags

from benchmarks.record import record
from rl4reason.cli.main import main as command_line
from rl4reason.runtime.files import read_json
from rl4reason.runtime.process import configure_process
from rl4reason.workdirs.jsonl import read_lines, read_rows

_KILLS = flags.DEFINE_integer("kills", 20, "For each loop.")
_LOOPS = flags.DEFINE_list("loops", "rl,sft,es,matwm,eval,search", "Which to try.")
_PATIENCE = 300
# Imported once, so that the time goes into the runs.
_PRELOADED = ["rl4reason.experiments.kinds", "orbax.checkpoint.v1", "matplotlib.figure"]
_PRELOADED += ["transformers.models.auto.tokenization_auto", "rl4reason.ml_master.run"]


@dataclasses.dataclass(frozen=True)
class Loop:
  arguments: list[str]
  log: str  # Gains a line with each piece of work.

  @property
  def has_checkpoints(self) -> bool:
    return self.arguments[0] == "train"

  def start(self, workdir: Path, output: Path) -> Any:
    """Starts a run whose log goes to `output`, which may be a named pipe."""
    arguments = [*self.arguments, f"--workdir={workdir}"]
    process = multiprocessing.get_context("forkserver").Process(
      target=_child, args=(arguments, output)
    )
    process.start()
    return process

  def run(self, workdir: Path, output: Path) -> str:
    (process := self.start(workdir, output)).join(_PATIENCE)
    _require(process.exitcode == 0, f"The run failed:\n{output.read_text()[-3000:]}")
    return output.read_text()

  def finished(self, workdir: Path) -> int:
    """The work that a new run would not do again."""
    if self.has_checkpoints:
      return max((int(x.parent.name) for x in workdir.glob("checkpoints/*/host.json")), default=0)
    return sum(1 for _ in read_lines(workdir / self.log))

  def await_work(self, process: Any, workdir: Path) -> None:
    """Until the process has logged a line of its own."""
    fewest = sys.maxsize
    while process.is_alive() and (count := len(list(read_lines(workdir / self.log)))) <= fewest:
      fewest = count
      time.sleep(0.01)

  def stored(self, workdir: Path) -> Any:
    """Without times and paths. A script's output tells its time."""
    rows = [*read_rows(workdir / self.log), read_json(workdir / "results.json")]
    varying = ("second", "workdir", "output")
    return [{k: x for k, x in row.items() if not any(y in k for y in varying)} for row in rows]


def _child(arguments: list[str], output: Path) -> None:
  file = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
  for stream in (1, 2):
    os.dup2(file, stream)
  signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, it would be inherited as ignored.
  sys.exit(command_line(arguments))


def _loops(root: Path) -> dict[str, Loop]:
  def train(name: str, steps: int, *more: str) -> Loop:
    keys = [f"steps={steps}", "checkpoint_every=3", *more]
    return Loop(["train", f"--config={name}", *(f"--config.{x}" for x in keys)], "metrics.jsonl")

  rng = random.Random(0)
  rows = [(rng.random(), rng.random()) for _ in range(3000)]
  (root / "table.csv").write_text("a,b,y\n" + "".join(f"{a},{b},{a > b}\n" for a, b in rows))
  small = ["evaluation.every=6", "evaluation.problems=16"]
  model = f"--model-path={root}/rl/calm"
  sampling = ["--k=64", "--max-rows=64", "--max-tokens=16", "--answer-format=last-number"]
  search = [f"--task={root}/table.csv", "--target=y", "--nodes=8", "--workers=1"]
  return {
    "rl": train("grpo_tiny", 24, *small),
    "sft": train("sft_tiny", 24, *small),
    "es": train("es_tiny", 24, *small, "es.population=8"),
    "matwm": train("matwm_tiny", 24, "env_steps_per_step=8", "logging.pictures=false"),
    "eval": Loop(["eval", model, "--eval-dataset=echo:test", *sampling], "responses.jsonl"),
    "search": Loop(["ml-master", *search], "journal.jsonl"),
  }


def _kills(loop: Loop, root: Path, calm: Any, span: float) -> dict[str, int]:
  """A quarter come while it starts, and the others within `span` seconds of its first work."""
  rng, kills, runs, start_up = random.Random(0), 0, 0, 1.0
  workdir, output = root / "killed", root / "output"
  while True:
    before, began = loop.finished(workdir), time.monotonic()
    process = loop.start(workdir, output)
    if kills == _KILLS.value:
      process.join(_PATIENCE)
    elif rng.random() < 0.25:
      process.join(rng.uniform(0, start_up))
    else:
      loop.await_work(process, workdir)
      start_up = time.monotonic() - began
      process.join(rng.uniform(0, span))
    process.kill()
    process.join()
    _require(loop.finished(workdir) >= before, "A kill lost finished work.")
    if process.exitcode == -9 and kills < _KILLS.value:
      kills += 1
      continue
    _require(process.exitcode == 0, f"It did not resume:\n{output.read_text()[-3000:]}")
    _require(loop.stored(workdir) == calm, "After kills, the results differ.")
    shutil.rmtree(workdir)
    runs += 1
    if kills == _KILLS.value:
      return {"kills": kills, "runs": runs}


def _full_disk(loop: Loop, root: Path, calm: Any) -> list[str]:
  """Once with no room at all, and once with room for some lines but for no checkpoint."""
  messages, output = [], root / "output"
  with _small_disk(root / "disk") as disk:
    for room in (0, 32_768) if loop.has_checkpoints else (0,):
      process = loop.start(workdir := disk / "run", output)
      loop.await_work(process, workdir)
      before = loop.finished(workdir)
      with contextlib.suppress(OSError), (disk / "ballast").open("wb", 0) as ballast:
        while ballast.write(bytes(2**20)):
          pass
      os.truncate(disk / "ballast", (disk / "ballast").stat().st_size - room)
      process.join(_PATIENCE)
      process.kill()
      text = output.read_text()
      is_clear = "No space left" in text.splitlines()[-1] and "Traceback" not in text
      _require(process.exitcode == 1 and is_clear, f"With a full disk:\n{text[-3000:]}")
      _require(loop.finished(workdir) >= before, "A full disk lost finished work.")
      messages.append(text.splitlines()[-1].replace(str(workdir), "WORKDIR"))
      (disk / "ballast").unlink()
    loop.run(workdir, output)
    _require(loop.stored(workdir) == calm, "After a full disk, the results differ.")
  return messages


@contextlib.contextmanager
def _small_disk(folder: Path) -> Iterator[Path]:
  folder.mkdir()
  subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", folder], check=True)
  try:
    yield folder
  finally:
    subprocess.run(["umount", "--lazy", folder], check=True)


def _interrupted(loop: Loop, root: Path, calm: Any, *, closes_pipe: bool) -> dict[str, int]:
  """Sends SIGHUP, or closes the pipe that the log goes to, once some work is done."""
  workdir, output = root / "interrupted", root / ("pipe" if closes_pipe else "output")
  if closes_pipe:
    os.mkfifo(output)
  process = loop.start(workdir, output)
  with output.open("rb") if closes_pipe else contextlib.nullcontext():
    loop.await_work(process, workdir)
    if not closes_pipe:
      os.kill(process.pid, signal.SIGHUP)
  process.join(_PATIENCE)
  logged, kept = len(list(read_lines(workdir / loop.log))), loop.finished(workdir)
  _require(kept == logged, f"Only {kept} of {logged} finished pieces of work were kept.")
  _require(closes_pipe or process.exitcode != 0, "SIGHUP did not stop the run.")
  has_finished = (workdir / "results.json").exists()
  _require(has_finished == (process.exitcode == 0), f"It ended with status {process.exitcode}.")
  loop.run(workdir, root / "output")
  _require(loop.stored(workdir) == calm, "After an interruption, the results differ.")
  shutil.rmtree(workdir)
  return {"status": process.exitcode, "done": logged, "kept": kept}


def _cut_in_half(path: Path) -> None:
  os.truncate(path, path.stat().st_size // 2)


def _overwrite_middle(path: Path) -> None:
  size = path.stat().st_size
  with path.open("r+b") as file:
    file.seek(size // 2)
    file.write(b"\xff" * min(4096, size // 4))


def _damaged(loop: Loop, root: Path, calm: Any, damage: Callable[[Path], None]) -> str:
  """Damages the newest checkpoint's largest file, or else the log that stands for checkpoints."""
  shutil.copytree(root / "calm", workdir := root / damage.__name__)
  newest = workdir.glob(f"checkpoints/{loop.finished(workdir)}/**/*")
  files = [x for x in newest if x.is_file()] if loop.has_checkpoints else [workdir / loop.log]
  damage(max(files, key=lambda x: x.stat().st_size))
  told = loop.run(workdir, root / "output").replace(str(workdir), "WORKDIR").splitlines()
  named = [x for x in told if "damaged" in x or "cut short" in x]
  _require(bool(named), "The damage was not named.")
  _require(loop.stored(workdir) == calm, "After a file was damaged, the results differ.")
  return named[0]


def _require(holds: bool, complaint: str) -> None:
  if not holds:
    raise SystemExit(complaint)


def _try(loop: Loop, root: Path) -> dict[str, Any]:
  process = loop.start(root / "calm", root / "output")
  loop.await_work(process, root / "calm")
  began = time.monotonic()
  process.join()
  span = (time.monotonic() - began) / 5
  _require(process.exitcode == 0, f"The run failed:\n{(root / 'output').read_text()[-3000:]}")
  calm = loop.stored(root / "calm")
  found: dict[str, Any] = {
    "full_disk": _full_disk(loop, root, calm),
    "cut_short": _damaged(loop, root, calm, _cut_in_half),
    "overwritten": _damaged(loop, root, calm, _overwrite_middle),
    "sighup": _interrupted(loop, root, calm, closes_pipe=False),
    "closed_pipe": _interrupted(loop, root, calm, closes_pipe=True),
  }
  return found | _kills(loop, root, calm, span)


def main(_: list[str]) -> None:
  configure_process()
  multiprocessing.set_forkserver_preload(_PRELOADED)
  figures = {}
  with tempfile.TemporaryDirectory() as folder:
    loops = _loops(root := Path(folder))
    for name in _LOOPS.value:
      (root / name).mkdir()
      if name == "eval" and not (root / "rl").exists():
        loops["rl"].run(root / "rl/calm", root / "output")
      figures[name] = _try(loops[name], root / name)
      record("faults", "make bench-faults", figures)


if __name__ == "__main__":
  app.run(main)
