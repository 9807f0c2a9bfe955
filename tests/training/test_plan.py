import importlib.util
import json
import subprocess
import sys

import jax
import pytest

import rl4reason
from rl4reason.devices.mesh import bytes_per_device
from rl4reason.training import plan as planning
from tests import tiny

GIB = 2**30


def small(**changes):
  return tiny.config(mesh__fsdp=4, mesh__tensor=2, data__max_prompt_tokens=32, **changes)


def on_v5e(*flags, config="grpo_math_7b"):
  if not importlib.util.find_spec("libtpu"):
    pytest.skip("It needs libtpu. Run `make test-tpu`.")
  command = [sys.executable, "-m", "rl4reason", "plan", f"--config={config}", *flags]
  return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def test_a_plan_counts_the_arrays_of_a_run(monkeypatch):
  config = small()
  found, scratch = planning.plan(config, jax.devices()), config.model.scratch
  real = tiny.scratch_model(scratch, tiny.mesh(fsdp=4, tensor=2), jax.random.key(0))
  arrays = found["arrays"]
  assert arrays["weights"]["bytes"] == bytes_per_device(real.variables)
  assert arrays["optimizer"]["bytes"] == 2 * arrays["weights"]["bytes"] + 4  # With a step count.
  assert arrays["cache"]["copies"] == 1 and 4 <= arrays["sampler_weights"]["copies"] < 4.2
  assert found["concurrent_rows"] == config.prompts_per_step * config.samples_per_prompt
  assert found["fits"] and min(found["phases"].values()) > 3 * arrays["weights"]["bytes"]
  monkeypatch.setattr(
    "rl4reason.devices.memory_plan.memory_bytes", lambda mesh: found["bytes_per_device"] - 1
  )
  monkeypatch.setattr(planning, "_smaller_runs", lambda *_: ())
  assert not planning.plan(config, jax.devices())["fits"]


def test_responses_longer_than_the_context_are_refused():
  with pytest.raises(rl4reason.UserError, match="no room in the model's context"):
    planning.plan(small(sampling__max_new_tokens=4096), jax.devices())


@pytest.mark.parametrize(
  "topology", ["v5e", "v9:8x8", "v5e:2x2x2", "v5e:0x8", "v5e:999x999", "h100:0", "h100:", "t4:2x2"]
)
def test_a_bad_topology_is_named(run, topology):
  status, _, error = run("plan", "--config=grpo_tiny", f"--topology={topology}")
  assert status == 1 and f"no topology '{topology}'" in error


@pytest.mark.tpu
def test_the_7b_config_fits_a_v5e_pod_with_nothing_held_twice():
  found = on_v5e("--topology=v5e:8x8")
  assert found["fits"] and 2 * GIB < found["bytes_per_device"] < 15.75 * GIB
  copies = {name: array["copies"] for name, array in found["arrays"].items()}
  assert copies.pop("sampler_weights") == pytest.approx(found["mesh"]["fsdp"], rel=0.01)
  assert copies == pytest.approx(dict.fromkeys(copies, 1), rel=0.01)


@pytest.mark.tpu
def test_the_32b_config_fits_with_a_member_on_every_eight_chips():
  found = on_v5e("--topology=v5e:16x16", config="es_math_32b")
  assert found["fits"] and 1 <= found["arrays"]["weights"]["copies"] <= 1.01
  assert found["arrays"]["sampler_weights"]["bytes"] == pytest.approx(32.8e9 * 2 / 8, rel=0.01)


@pytest.mark.tpu
def test_matwms_paper_size_fits_eight_chips():
  assert on_v5e("--topology=v5e:2x4", config="matwm_paper_smax")["fits"]


@pytest.mark.tpu
def test_it_does_not_fit_four_chips():
  assert not on_v5e("--topology=v5e:2x2")["fits"]
