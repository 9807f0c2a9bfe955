"""Checks whether this machine can train, before a run finds out.

A broken installation may not even import JAX, so each check imports what it needs.
"""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl4reason.devices import hardware
from rl4reason.rewards.protocol import parts_of
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import PathLike, absolute, as_path, in_bucket
from rl4reason.sandbox.programs import Sandbox, sandbox_obstacle

if TYPE_CHECKING:
  from rl4reason.experiments.kinds import AnyConfig

_GIB = 2**30
_KEPT_CHECKPOINTS = 4  # The last two, the best, and the one that is being written.


def doctor(config: "AnyConfig | None" = None, workdir: PathLike = "runs") -> dict[str, Any]:
  """Checks the packages, devices, kernels, memory, sandbox, workdir and model cache.

  Args:
    config: if given, its settings, data, reward, model and size are checked too.
    workdir: where a run would write. It need not exist, and nothing is left in it.

  Returns:
    A dict with `ok` and `checks`. Each check has `ok`, a `detail` that says what was found or what
    to do, and `needed`. A check that is not needed, such as that of the sandbox for a run that
    executes no programs, does not count towards the overall `ok`.
  """
  checks: dict[str, Callable[[], str]] = {
    "versions": _versions,
    "devices": _devices,
    "kernels": _kernels,
    "memory": lambda: _memory(config),
    "sandbox": _sandbox,
    "workdir": lambda: _workdir(config, workdir),
    "model_cache": lambda: _model_cache(config),
  }
  if config is not None:
    checks["config"] = lambda: _config(config)
  if hasattr(config, "stages"):
    checks["reward"] = lambda: _reward(config)
  results = {name: _result(check) | {"needed": True} for name, check in checks.items()}
  results["sandbox"]["needed"] = _runs_programs(config)
  return {"ok": all(x["ok"] or not x["needed"] for x in results.values()), "checks": results}


def _result(check: Callable[[], str]) -> dict[str, Any]:
  try:
    return {"ok": True, "detail": check()}
  except Exception as error:  # One broken part must not hide the state of the others.
    return {
      "ok": False,
      "detail": str(error) if isinstance(error, UserError) else repr(error)[:500],
    }


def _versions() -> str:
  if conflicts := hardware.version_conflicts():
    raise UserError(". ".join(conflicts) + ".")
  versions = hardware.installed_versions() | {"NVIDIA's driver": hardware.nvidia_driver()}
  return ", ".join(f"{name} {version}" for name, version in versions.items() if version)


def _devices() -> str:
  from rl4reason.devices.properties import check_devices

  return check_devices()


def _kernels() -> str:
  import jax

  from rl4reason.devices.properties import fastest_dtype
  from rl4reason.models.attention.kernels import check_kernel, fused_kernel

  device = jax.local_devices()[0]
  dtype = fastest_dtype(device)
  head_width = 32 if device.platform == "cpu" else 128
  fused = fused_kernel(device, head_width, dtype)
  names: list[Any] = [fused, fused == "cudnn" and "cudnn_pages", "blockwise"]
  results = {name: check_kernel(name, 2, head_width, dtype) for name in names if name}
  detail = "; ".join(f"{name} in {dtype}: {result.detail}" for name, result in results.items())
  if not all(result.passed for result in results.values()):
    raise UserError(f"{detail}. Training never uses a fused kernel that fails.")
  return detail


def _memory(config: "AnyConfig | None") -> str:
  from rl4reason.devices.mesh import make_mesh
  from rl4reason.devices.properties import host_memory_bytes, memory_bytes

  detail = f"JAX may use {memory_bytes(make_mesh()) / _GIB:.1f} GiB on each device"
  if not (stages := _sized_stages(config)):
    return detail
  peak, host = max(x.peak for x in stages), max(x.host for x in stages)
  detail += f", and an update needs about {peak / _GIB:.1f}"
  if not all(stage.fits() for stage in stages):
    raise UserError(f"{detail}. The run may not fit; `rl4reason plan` suggests settings that do.")
  if (mesh := stages[0].model.mesh).devices.flat[0].platform == "cpu":
    host = max(host, int(peak) * len(mesh.local_devices))
  total = host_memory_bytes()
  detail += f". The host has {total / _GIB:.1f} GiB, and needs about {host / _GIB:.1f}"
  if host > total:
    raise UserError(f"{detail}. Use a machine with more memory, or a smaller model.")
  return detail


def _sandbox() -> str:
  if obstacle := sandbox_obstacle():
    raise UserError(obstacle)
  return "bubblewrap starts Python with no network"


def _workdir(config: "AnyConfig | None", workdir: PathLike) -> str:
  if in_bucket(folder := absolute(workdir)):
    (probe := folder / f".doctor-{os.getpid()}").write_bytes(b"")
    probe.unlink()
    return f"{folder} can be written"
  free = _free_bytes(folder)
  detail = f"{folder} can be written, and has {free / _GIB:.1f} GiB free"
  needed = _KEPT_CHECKPOINTS * max((x.checkpoint for x in _sized_stages(config)), default=0)
  if needed > free:
    raise UserError(f"{detail}, but the run's checkpoints need {needed / _GIB:.1f}.")
  return detail


def _model_cache(config: "AnyConfig | None") -> str:
  from huggingface_hub import constants

  from rl4reason.models import hub

  path = getattr(getattr(config, "model", None), "path", None)
  if path is not None and as_path(path).is_dir():
    return f"{path} is a folder, so nothing is downloaded"
  if path is not None and any(hub.download_config(os.fspath(path)).glob("*.safetensors")):
    return f"{path} is in {constants.HF_HUB_CACHE}"
  if constants.HF_HUB_OFFLINE:
    if path is not None:
      raise UserError(f"HF_HUB_OFFLINE is set, and the cache lacks the weights of {path}.")
    return f"HF_HUB_OFFLINE is set, so only the models in {constants.HF_HUB_CACHE} can be loaded"
  free = _free_bytes(Path(constants.HF_HUB_CACHE))
  return (
    f"models will be downloaded to {constants.HF_HUB_CACHE}, which has {free / _GIB:.1f} GiB free"
  )


def _config(config: "AnyConfig") -> str:
  from rl4reason.experiments.kinds import check_inputs

  check_inputs(config)
  return "its settings are valid, and its data can be read"


def _reward(config: Any) -> str:
  from rl4reason.training.config import stage_configs
  from rl4reason.training.datasets import SELF_CHECK_ADVICE, Problems

  try:
    problems = Problems.read(config, stages := stage_configs(config))
  except UserError:
    return "It was not tried, since the check of the config has failed."
  found = problems.check_rewards(config, stages)
  detail = " ".join(f"{key}: {findings}" for key, findings in found)
  if any(findings.are_many for _, findings in found):
    raise UserError(f"{detail} {SELF_CHECK_ADVICE}")
  return detail or "No row was tried. data.check_reward=all tries a judge, or your own reward."


def _sized_stages(config: "AnyConfig | None") -> list[Any]:
  """Returns the `MemoryModel` of each stage of a language-model run, or none for anything else."""
  if not hasattr(config, "stages"):
    return []
  import jax

  from rl4reason.training.config import Config
  from rl4reason.training.plan import sized_stages

  assert isinstance(config, Config)
  return sized_stages(config, jax.devices())


def _runs_programs(config: "AnyConfig | None") -> bool:
  sandboxes = (getattr(x, "sandbox", None) for x in parts_of(getattr(config, "reward", None)))
  return any(isinstance(x, Sandbox) and not x.allow_unisolated for x in sandboxes)


def _free_bytes(folder: Path) -> int:
  """Returns the free space of a folder that need not exist yet, after writing a file there."""
  existing = next(path for path in (folder, *folder.parents) if path.exists())
  try:
    tempfile.TemporaryFile(dir=existing).close()
  except OSError as error:
    raise UserError(f"Cannot write to {existing}: {error.strerror}.") from None
  return shutil.disk_usage(existing).free
