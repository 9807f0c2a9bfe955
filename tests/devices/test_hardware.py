"""A folder stands in for a machine's /dev, /proc and /sys."""

import json
import socket
from unittest import mock

import jax
import pytest

import rl4reason
from rl4reason.devices import cluster, compiling, hardware
from rl4reason.workdirs import sharing
from rl4reason.workdirs.workdir import Workdir
from tests import tiny

DRIVER = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {}.159.04  Release Build\n"
JAX = {"jax": "0.11.2", "jaxlib": "0.11.2"}
TPU = {"sys/bus/pci/devices/0/vendor": "0x1ae0\n", "sys/bus/pci/devices/0/device": "0x0063\n"}


def gpu(driver):
  return {"dev/nvidia3": "", "proc/driver/nvidia/version": DRIVER.format(driver)}


def card(device):
  return {"sys/bus/pci/devices/1/vendor": "0x10de\n", "sys/bus/pci/devices/1/device": device}


@pytest.fixture
def machine(tmp_path, monkeypatch):
  jax.devices()  # The backend reads JAX_PLATFORMS when it starts.

  def machine(files, plugins=None):
    for name, text in files.items():
      (tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
      (tmp_path / "root" / name).write_text(text)
    monkeypatch.setattr(hardware, "_ROOT", tmp_path / "root")
    monkeypatch.setattr(hardware, "installed_versions", lambda: JAX | (plugins or {}))
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

  return machine


@pytest.mark.parametrize(
  ("files", "extra"),
  [
    ({}, None),
    (TPU | {"sys/bus/pci/devices/0/device": "0x0042"}, None),  # Google's network card.
    (TPU, "tpu"),
    (gpu(580), "cuda"),
    (gpu(550), "cuda12"),
    (gpu(580) | card("0x1db4"), "cuda12"),  # A V100.
    (gpu(580) | card("0x1eb8"), "cuda"),  # A T4.
  ],
)
def test_the_extra_suits_the_hardware(machine, files, extra):
  machine(files)
  assert hardware.needed_extra() == extra


@pytest.mark.parametrize(
  ("files", "plugins", "advice"),
  [
    (gpu(550), {}, "pip install 'rl4reason[cuda12]'"),
    (gpu(550), {"jax-cuda12-plugin": "0.7.2"}, "pip install 'jax[cuda12]==0.11.2'"),
    (gpu(550), {"jax-cuda13-plugin": "0.11.2"}, "driver 580 or newer, and this is 550"),
    (TPU, {"libtpu": "0.0.21"}, "pip install 'jax[tpu]==0.11.2'"),
  ],
)
@pytest.mark.parametrize("config", ["grpo_tiny", "matwm_tiny"])
def test_an_unusable_accelerator_stops_training(machine, tmp_path, config, files, plugins, advice):
  machine(files, plugins)
  with pytest.raises(rl4reason.UserError, match="set JAX_PLATFORMS=cpu") as refusal:
    rl4reason.train(rl4reason.load_config(config), tmp_path / "run")
  assert advice in str(refusal.value) and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
  ("name", "value"), [("JAX_PLATFORMS", "cpu"), ("CUDA_VISIBLE_DEVICES", "")]
)
def test_asking_for_the_cpu_is_respected(machine, monkeypatch, name, value):
  machine(gpu(580))
  monkeypatch.setenv(name, value)
  assert hardware.attached_accelerator() is None and hardware.version_conflicts() == []


def test_one_host_of_a_slice_does_not_train_alone(monkeypatch, tmp_path):
  monkeypatch.setattr(jax, "process_count", lambda: 4)
  with pytest.raises(rl4reason.UserError, match="one of 4 hosts"):
    rl4reason.train(tiny.config(), tmp_path / "run")


def test_the_doctor_passes_a_sound_machine_and_leaves_nothing(run, tmp_path):
  status, out, _ = run("doctor", "--config=grpo_tiny", f"--workdir={tmp_path}/new/run")
  found = json.loads(out)
  assert status == 0 and found["ok"] and not any(tmp_path.iterdir())
  assert found["checks"]["devices"]["detail"].startswith("8 x cpu")
  assert {"versions", "kernels", "memory", "sandbox", "workdir", "model_cache"} < {*found["checks"]}


def test_the_doctor_reports_every_fault_by_itself(run, machine, tmp_path):
  machine(gpu(550))
  (tmp_path / "file").write_text("")
  keys = "--config.data.train=absent.jsonl", "--config.model.scratch.width=16384"
  status, out, error = run("doctor", "--config=grpo_tiny", f"--workdir={tmp_path}/file/run", *keys)
  checks = json.loads(out)["checks"]
  failed = {name for name, check in checks.items() if check["needed"] and not check["ok"]}
  assert status == 1 and failed == {"versions", "devices", "memory", "workdir", "config"}
  assert "absent.jsonl" in checks["config"]["detail"] and "failed: versions, devices" in error


SLURM = {"SLURM_JOB_ID": "7", "SLURM_STEP_NODELIST": "node[03-04]", "SLURM_PROCID": "1"}
SLURM |= {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "SLURM_LOCALID": "1"}
SLICE = {"TPU_WORKER_HOSTNAMES": "127.0.0.7,127.0.0.8", "TPU_WORKER_ID": "1"}


@pytest.mark.parametrize(
  ("variables", "expected"),
  [
    ({}, None),
    (SLURM | {"SLURM_STEP_NUM_TASKS": "1"}, None),  # An interactive shell in an allocation.
    (SLURM | {"SLURM_STEP_NUM_NODES": "2"}, ("node03:8476", 2, 1, None)),
    (SLURM | {"SLURM_STEP_NUM_NODES": "1"}, ("node03:8476", 2, 1, [1])),
    (SLICE, ("127.0.0.7:8476", 2, 1, None)),
    (SLICE | {"TPU_WORKER_HOSTNAMES": "localhost"}, None),
  ],
)
def test_a_cluster_is_detected_from_the_environment_alone(monkeypatch, variables, expected):
  monkeypatch.setattr("jax._src.clusters.cloud_tpu_cluster.get_metadata", pytest.fail)
  monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
  monkeypatch.setattr(socket, "gethostbyname", lambda name: "192.0.2.3")  # It is never contacted.
  for name, value in (variables | {"JAX_COORDINATOR_PORT": "8476"}).items():
    monkeypatch.setenv(name, value)
  assert cluster.detect_cluster() == expected


@pytest.mark.parametrize(("nodes", "address"), [("2", "192.0.2.3"), ("1", "127.0.1.1")])
def test_a_slurm_node_whose_name_means_loopback_is_known_by_its_route(monkeypatch, nodes, address):
  probe = mock.MagicMock()
  probe.__enter__().getsockname.return_value = "192.0.2.3", 0
  monkeypatch.setattr(socket, "socket", lambda type: probe)
  monkeypatch.setattr(socket, "gethostbyname", {"node03": "127.0.1.1", "node04": "192.0.2.4"}.get)
  for name, value in (
    SLURM | {"JAX_COORDINATOR_PORT": "8476", "SLURM_STEP_NUM_NODES": nodes}
  ).items():
    monkeypatch.setenv(name, value)
  assert cluster.detect_cluster().coordinator == f"{address}:8476"


def test_hosts_give_xla_no_bucket(monkeypatch, tmp_path):
  config = mock.Mock(values={"jax_compilation_cache_dir": "gs://bucket/compiled"})
  monkeypatch.setattr(sharing, "jax", mock.Mock(config=config))
  monkeypatch.setattr(sharing, "_check_visible", mock.Mock())
  monkeypatch.setattr(sharing.hosts, "count", lambda: 2)
  sharing.share_workdir(Workdir(tmp_path))
  config.update.assert_called_once_with("jax_persistent_cache_enable_xla_caches", "none")


@pytest.mark.parametrize(("hosts", "own"), [(1, None), (2, None), (1, "/mine")])
def test_only_a_lone_host_that_chose_no_compilation_cache_gets_ours(monkeypatch, hosts, own):
  values = {"jax_compilation_cache_dir": own, "jax_persistent_cache_min_compile_time_secs": 1}
  fake = mock.Mock(config=mock.Mock(values=values), process_count=lambda: hosts)
  monkeypatch.setattr(compiling, "jax", fake)
  monkeypatch.setattr(compiling, "compilation_cache", cache := mock.Mock())
  monkeypatch.setenv("XDG_CACHE_HOME", "/caches")
  compiling.keep_compiled_programs.__wrapped__()
  expected = [mock.call("/caches/rl4reason/compiled")] * (hosts == 1 and not own)
  assert cache.set_cache_dir.call_args_list == expected
