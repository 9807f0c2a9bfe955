"""Training in real processes, which get real signals."""

import json
import os
import random
import re
import signal
import subprocess
import sys
import time

import pytest

from tests import tiny

# With DIE_AT=N, the process kills itself just before its Nth rename or deletion in the workdir:
# the moments at which a crash could leave files that disagree.
LAUNCHER = """
import os, sys
left = int(os.environ.get("DIE_AT", 0))

def count(event, args):
  global left
  if event in ("os.rename", "shutil.rmtree") and str(args[0]).startswith(os.environ["WORKDIR"]):
    left -= 1
    if left == 0:
      os.kill(os.getpid(), 9)

sys.addaudithook(count)
from rl4reason.cli.main import main
sys.exit(main())
"""


@pytest.fixture(scope="module")
def start():
  processes = []

  def start(workdir, *flags, die_at=0):
    command = [
      sys.executable,
      "-c",
      LAUNCHER,
      "train",
      "--config=grpo_tiny",
      f"--workdir={workdir}",
    ]
    command += ["--config.steps=12", "--config.checkpoint_every=2", "--config.evaluation.every=3"]
    command += ["--config.prompts_per_step=4", "--config.evaluation.problems=16"]
    command += ["--config.logging.pictures=false"]
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "DIE_AT": str(die_at), "WORKDIR": str(workdir)}
    processes.append(
      subprocess.Popen([*command, *flags], env=env, stderr=subprocess.PIPE, text=True)
    )
    return processes[-1]

  yield start
  for process in processes:
    with process:
      process.kill()


def wait_for(process, text):
  assert any(text in line for line in process.stderr)


def finish(process):
  err = process.communicate()[1]
  assert process.returncode == 0, err


def record(workdir):
  names = ("results.json", "evaluations.jsonl", "samples.jsonl", "attempts.jsonl")
  paths = [*(workdir / name for name in names), *workdir.glob("held_out/*.jsonl")]
  paths += workdir.glob("rollouts/*.gz")
  return (
    tiny.metrics(workdir),
    {path.relative_to(workdir): path.read_bytes() for path in paths},
    sorted(path.name for path in (workdir / "checkpoints").iterdir()),
  )


@pytest.fixture(scope="module")
def uninterrupted(start, tmp_path_factory):
  workdir = tmp_path_factory.mktemp("uninterrupted")
  finish(start(workdir))
  return record(workdir)


@pytest.mark.slow
def test_kills_at_random_moments_change_nothing(start, uninterrupted, tmp_path):
  rng = random.Random(0)
  for _ in range(3):
    process = start(tmp_path)
    wait_for(process, "spent")
    time.sleep(rng.uniform(0, 0.7))
    process.kill()
    process.wait()
  with (tmp_path / "metrics.jsonl").open("a") as file:
    file.write('{"step": 9, "rew')
  finish(start(tmp_path))
  assert record(tmp_path) == uninterrupted


@pytest.mark.parametrize("die_at", [*tiny.slow(*range(1, 20)), 20, *tiny.slow(*range(21, 31))])
def test_a_kill_between_two_file_operations_changes_nothing(start, uninterrupted, tmp_path, die_at):
  process = start(tmp_path, die_at=die_at)
  process.communicate()
  assert process.returncode == -signal.SIGKILL
  finish(start(tmp_path))
  assert record(tmp_path) == uninterrupted


def test_a_second_run_is_refused_and_sigterm_saves_first(start, tmp_path):
  flags = [
    "--config.steps=100000",
    "--config.checkpoint_every=100000",
    "--config.evaluation.every=0",
  ]
  first = start(tmp_path, *flags)
  while not re.search(r"step (?![12]/)\d+/", line := first.stderr.readline()):
    assert line
  first.send_signal(signal.SIGSTOP)
  second = start(tmp_path, *flags)
  assert "Another run is live" in second.communicate()[1] and second.returncode == 1

  first.send_signal(signal.SIGTERM)
  first.send_signal(signal.SIGCONT)
  err = first.communicate()[1]
  assert first.returncode == 128 + signal.SIGTERM and "Traceback" not in err
  last = tiny.metrics(tmp_path)[-1]["step"]
  assert json.loads((tmp_path / f"checkpoints/{last}/host.json").read_text())["step"] == last >= 3


@pytest.mark.parametrize("fault", ["hang-up", "closed pipe"])
def test_a_lost_terminal_or_log_reader_saves_first(start, tmp_path, fault):
  process = start(
    tmp_path, "--config.steps=100000", "--config.checkpoint_every=100000", "--config.data.eval=none"
  )
  wait_for(process, "step 1/")
  process.send_signal(signal.SIGHUP) if fault == "hang-up" else process.stderr.close()
  assert process.wait(120) == 128 + (signal.SIGHUP if fault == "hang-up" else signal.SIGPIPE)
  assert (tmp_path / f"checkpoints/{tiny.metrics(tmp_path)[-1]['step']}/host.json").exists()


POOLS = """
import multiprocessing, signal, rl4reason

def obeys_sigterm(text):
  return float(signal.getsignal(signal.SIGTERM) == signal.SIG_DFL)

@rl4reason.GroupReward
def pooled(example, responses):
  with multiprocessing.get_context("fork").Pool(1) as forked:
    with multiprocessing.get_context("spawn").Pool(1) as spawned:
      return [forked.apply(obeys_sigterm, "a") * spawned.apply(obeys_sigterm, "a")] * len(responses)

def get_config():
  config = rl4reason.load_config("grpo_tiny")
  config.reward, config.prompts_per_step, config.data.eval = pooled, 1, None
  return config
"""


def test_a_reward_may_use_process_pools(start, tmp_path):
  (tmp_path / "my.config.py").write_text(POOLS)
  finish(start(tmp_path / "run", f"--config={tmp_path}/my.config.py", "--config.steps=1"))
  assert tiny.metrics(tmp_path / "run")[0]["reward"] == 1
