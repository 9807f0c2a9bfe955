"""Two real processes of two devices each, against one process of one device."""

import itertools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import rl4reason
from rl4reason.runtime import settings
from rl4reason.runtime.files import as_path
from tests import tiny

# DAPO draws new prompts in some steps and not in others, which the hosts must agree on.
CONFIG = """
import os
import rl4reason

def reward(example, response):
  if path := os.environ.get("GRADED"):
    with open(path, "a") as file:
      print(file=file)
  if os.environ.get("FAULTY"):
    raise KeyError("oops")
  return rl4reason.CorrectAnswer("last-number")(example, response)

def get_config():
  config = rl4reason.load_config("grpo_tiny")
  config.steps, config.checkpoint_every, config.prompts_per_step = 4, 2, 8
  config.evaluation.problems, config.objective.sampling_rounds = 16, 3
  config.reward, config.logging.pictures = reward, False
  return config
"""
OWN_LOOP = """
import random
import sys
import threading
import jax
import optax
import rl4reason
from rl4reason.runtime import hosts

address, host, output = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.distributed.initialize(address, 2, host, coordinator_bind_address=address)
config = rl4reason.load_config("grpo_tiny")
model, examples = rl4reason.init_model(config.model), rl4reason.load_examples("echo:train")
options = {"n": 16, "key": jax.random.key(0), "sampling": config.sampling}
try:
  rl4reason.rollout(model, examples[8 * host : 8 * host + 8], **options)
except rl4reason.UserError as error:
  print(error)

class Dice(rl4reason.Environment):
  def reset(self, example):
    print("A rollout was played.")
    self.unpicklable, self.turns = threading.Lock(), 0
    return str(random.random())[-3:]

  def step(self, turn):
    self.turns += 1
    return None if self.turns == 3 else str(random.random())[-2:]

ends = rl4reason.SamplingConfig(24, stop=list("01234"))
few = options | {"n": 2, "sampling": ends, "environment": Dice}
played = rl4reason.rollout(model, examples[:3], **few)
scored = rl4reason.score(lambda example, response: response.environment.turns, played)
rows = [(row.tokens.tolist(), x.rewards.tolist()) for x in scored for row in x.group.with_prompts()]
assert max(x.rewards.max() for x in scored) == 3 and len(set(map(str, hosts.gather(rows)))) == 1
learner = rl4reason.make_learner(model, config.objective, optax.lion(1e-3), micro_batch_tokens=768)
scored = rl4reason.score(config.reward, rl4reason.rollout(model, examples[:8], **options))
state, _ = learner.train_epochs(learner.init(model), learner.make_batch(scored), mini_batches=2)
rl4reason.export(learner.model(state), output)
print(learner.model(state).version, model.version)
"""
ports = itertools.count(20_000, 2)


@pytest.fixture(scope="module")
def config_file(tmp_path_factory):
  path = tmp_path_factory.mktemp("config") / "two_hosts.py"
  path.write_text(CONFIG)
  return path


@pytest.fixture(scope="module")
def start(config_file):
  assert "RL4REASON_TEST_ISOLATED" in os.environ, "Run tests/test_isolated.py instead."
  processes = []

  def start(workdir, *flags, variables=({}, {})):
    command = [sys.executable, "-m", "rl4reason", "train", f"--config={config_file}"]
    command += [
      f"--workdir={workdir}",
      "--hosts=2",
      f"--coordinator=127.0.0.1:{next(ports)}",
      *flags,
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    for host, own in enumerate(variables):
      env = os.environ | {"JAX_NUM_CPU_DEVICES": "2"} | own
      processes.append(subprocess.Popen([*command, f"--host-id={host}"], env=env, **pipes))
    return processes[-2:]

  yield start
  for process in processes:
    with process:
      process.kill()


@pytest.fixture(scope="module")
def alone(config_file):
  def alone(workdir, **changes):
    config = rl4reason.load_config(config_file)
    settings.override(config, {"mesh.fsdp": 1} | changes)
    rl4reason.train(config, workdir)
    return tiny.metrics(as_path(workdir))

  return alone


@pytest.fixture(scope="module")
def expected(alone, tmp_path_factory):
  return alone(tmp_path_factory.mktemp("alone"), steps=6)


def finish(job, status=0):
  outputs = [process.communicate(timeout=240) for process in job]
  assert [process.returncode for process in job] == [status] * 2, outputs
  assert not any("Traceback" in err for _, err in outputs), outputs
  return outputs


def wait_for(process, text):
  assert any(text in line for line in process.stderr)


def assert_same(found, expected):
  assert len(found) == len(expected)
  for row, wanted in zip(found, expected, strict=True):
    assert tiny.without_scheduling(row) == pytest.approx(
      tiny.without_scheduling(wanted), rel=1e-3, abs=1e-5
    )


def test_two_hosts_give_one_hosts_metrics_and_one_host_resumes(start, alone, expected, tmp_path):
  graded = [tmp_path / f"graded{host}" for host in range(2)]
  first, second = finish(start(tmp_path / "run", variables=[{"GRADED": str(x)} for x in graded]))
  assert "4 steps are saved" in first[0] and "saved" not in second[0] and "step" not in second[1]
  rows = tiny.metrics(tmp_path / "run")
  responses = sum(round(row["generated_tokens"] / row["length"]) for row in rows) + 2 * 16
  assert responses > 4 * 8 * 16 + 2 * 16  # Some step drew again.
  assert [path.stat().st_size for path in graded] == [responses / 2] * 2
  assert_same(alone(tmp_path / "run", steps=6), expected)


@pytest.mark.slow
def test_two_hosts_fork_the_run_of_one(start, alone, expected, tmp_path):
  alone(tmp_path / "parent", steps=2)
  finish(start(tmp_path / "fork", f"--fork={tmp_path}/parent:2"))
  assert_same(tiny.metrics(tmp_path / "fork"), expected[:4])


def test_a_public_loop_runs_on_two_hosts_unless_their_examples_differ(tmp_path):
  command = [sys.executable, "-c", OWN_LOOP, f"127.0.0.1:{next(ports)}"]
  options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
  options["env"] = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
  job = [subprocess.Popen([*command, host, tmp_path / "out"], **options) for host in "01"]
  outputs = finish(job)
  exported = rl4reason.load_model(tmp_path / "out").version
  assert ["A rollout was played." in out for out, _ in outputs] == [True, False]
  for out, _ in outputs:
    trained, started = out.split()[-2:]
    assert "The hosts passed different examples" in out and exported == trained != started


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_host_ends_the_other_and_the_restart_resumes(start, expected, tmp_path, victim):
  job = start(tmp_path, "--config.steps=100000")
  for _ in range(2):  # The first step's line, and one that comes seconds later.
    wait_for(job[0], "/100000 |")
  job[victim].kill()
  error = job[1 - victim].communicate(timeout=400)[1]
  assert job[1 - victim].returncode, error
  saved = max(int(path.parent.name) for path in tmp_path.glob("checkpoints/*/host.json"))
  first, _ = finish(start(tmp_path, f"--config.steps={max(saved, 6)}"))
  assert f"Resuming from step {saved}." in first[1]
  assert_same(tiny.metrics(tmp_path)[:6], expected)


@pytest.mark.slow
def test_sigterm_to_one_host_saves_and_stops_both(start, tmp_path):
  job = start(tmp_path, "--config.steps=100000", "--config.checkpoint_every=100000")
  wait_for(job[0], "step 1/")
  job[1].terminate()
  finish(job, 128 + signal.SIGTERM)
  last = tiny.metrics(tmp_path)[-1]["step"]
  assert json.loads((tmp_path / f"checkpoints/{last}/host.json").read_text())["step"] == last


@pytest.mark.slow
def test_a_fault_on_one_host_is_reported_by_both(start, tmp_path):
  for _, error in finish(start(tmp_path, variables=[{}, {"FAULTY": "1"}]), 1):
    assert "The reward raised KeyError: 'oops'" in error


@pytest.mark.slow
def test_lora_on_a_tensor_mesh_in_a_bucket(start, alone, bucket, tmp_path):
  mesh = "--config.mesh.fsdp=2", "--config.mesh.tensor=2"
  finish(start("gs://bucket/hosts", "--config.model.lora_rank=2", *mesh))
  changes = {"steps": 6, "model.lora_rank": 2}
  assert_same(alone("gs://bucket/hosts", **changes), alone(tmp_path, **changes))


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_es_takes_the_same_steps_on_two_hosts(start, alone, tmp_path, rank):
  changes = {"method": "es", "steps": 2, "sampling.temperature": 0, "es.noise_rank": rank}
  changes |= {"es.population": 6, "es.sigma": 0.05, "es.alpha": 0.05, "prompts_per_step": 32}
  finish(start(tmp_path / "two", *(f"--config.{key}={x}" for key, x in changes.items())))
  expected = alone(tmp_path / "one", **changes)
  assert_same(tiny.metrics(tmp_path / "two"), expected)
  assert all(row["fitness_std"] > 0 for row in expected)
  two, one = (rl4reason.load_model(tmp_path / name).variables for name in ("two", "one"))
  tiny.assert_trees_close(two, one, 1e-5)


def test_a_launcher_starts_inspects_and_stops_two_hosts(tmp_path):
  port = next(ports)
  env = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
  env["PYTHONPATH"] += f":{Path(__file__).parents[2]}"

  def launch(*args):
    command = [sys.executable, "-m", "launch.local", "--hosts=2", f"--port={port}", *args]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done
    return done.stdout

  def states(action):
    return [json.loads(line)["state"] for line in launch(action).splitlines()]

  (tmp_path / "mine.py").write_text(CONFIG)
  try:
    assert "Started: step" in launch("--", "--config=mine.py", "--config.steps=100000")
    assert states("status") == ["running"] * 2
  finally:
    assert states("stop") == ["stopped"] * 2
  last = tiny.metrics(tmp_path / "runs/mine")[-1]["step"]
  assert f"Saved step {last}." in launch("logs")
  assert "Devices: 4 x cpu on 2 hosts" in (tmp_path / "rl4reason-job/train-0.log").read_text()


@pytest.mark.slow
def test_hosts_with_workdirs_of_their_own_are_refused(config_file, tmp_path):
  command = [sys.executable, "-m", "rl4reason", "train", f"--config={config_file}"]
  variables = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "localhost", "SLURM_LOCALID": "0"}
  variables |= {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "JAX_NUM_CPU_DEVICES": "1"}
  job = [
    subprocess.Popen(
      [*command, f"--workdir={tmp_path / host}"],
      env=os.environ | variables | {"SLURM_PROCID": host},
      stderr=subprocess.PIPE,
      text=True,
    )
    for host in "01"
  ]
  assert all("must share the workdir" in error for _, error in finish(job, 1))


def test_host_0_listens_on_the_coordinators_address_alone(start, tmp_path):
  def listeners():
    tables = (Path(f"/proc/net/{name}").read_text().splitlines()[1:] for name in ("tcp", "tcp6"))
    return [x.split()[1] for table in tables for x in table if x.split()[3] == "0A"]

  before = listeners()
  (host,) = start(tmp_path, "--coordinator=127.0.0.2:30000", variables=[{}])[-1:]
  while len(new := set(listeners()) - set(before)) < 1:
    assert host.poll() is None
    time.sleep(0.05)
  host.kill()
  assert sorted(x[-13:] for x in new) == ["0200007F:7530"]
