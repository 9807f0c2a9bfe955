import gc
import importlib.metadata
import logging
import os
import sys
from pathlib import Path
from unittest import mock

# Before JAX is imported. Tiny models spend their time compiling, so LLVM is told not to optimise.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
if importlib.metadata.version("jaxlib").startswith("0.10."):  # An unknown flag would abort.
  os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"  # Compiles a third sooner.
  os.environ["XLA_FLAGS"] += " --xla_cpu_parallel_codegen_split_count=1"  # Other cores are busy.
  os.environ["XLA_FLAGS"] += " --xla_llvm_disable_expensive_passes=true"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
# OpenEnv's server imports these two.
os.environ.update(GRADIO_ANALYTICS_ENABLED="False", FASTMCP_CHECK_FOR_UPDATES="off")

import jax
import pytest

from rl4reason.cli import main as cli
from rl4reason.runtime.process import configure_process
from tests import tiny

# A worker that kept all the memory that it has freed would grow to 8 GB.
with mock.patch("rl4reason.runtime.process._has_glibc", bool):
  configure_process()

ISOLATED = "RL4REASON_TEST_ISOLATED" in os.environ  # See test_isolated.py.

gc.set_threshold(50_000)  # Imports and tracing make millions of objects that are not garbage.


def pytest_collection_modifyitems(items):
  """Starts MATWM's long files early, so that no worker is left to finish one alone."""
  items.sort(key=lambda item: item.path.parent.name != "matwm")


@pytest.fixture(scope="session", autouse=True)
def quick_subprocesses():
  folders = [str(Path(__file__).parent / "subprocesses"), os.environ.get("PYTHONPATH")]
  os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(pytestconfig):
  """Keeps compiled programs for all workers, subprocesses and later runs, until `--cache-clear`."""
  if ISOLATED and "JAX_COMPILATION_CACHE_DIR" in os.environ:
    return
  options = {
    "jax_compilation_cache_dir": str(pytestconfig.cache.mkdir("compiled")),
    "jax_persistent_cache_min_compile_time_secs": 0,
  }
  for name, value in options.items():
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
  """Keeps what earlier modules left, such as JAX's traces, out of later garbage collections."""
  gc.freeze()


@pytest.fixture(scope="session")
def model():
  return tiny.model()


@pytest.fixture
def run(capsys, monkeypatch):
  """Runs a command line in this process, and returns its status, stdout and stderr."""
  logger = logging.getLogger("rl4reason")
  for name in ("handlers", "propagate", "level"):  # Put back afterwards.
    monkeypatch.setattr(logger, name, getattr(logger, name))
  monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
  monkeypatch.setattr(cli, "configure_process", lambda: None)

  def run(*args):
    return cli.main(list(map(str, args))), *capsys.readouterr()

  return run
