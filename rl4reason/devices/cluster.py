"""Connects the hosts of a multi-host job. JAX's heartbeat ends them all if one is lost."""

import contextlib
import os
import re
import socket
from typing import NamedTuple
from unittest import mock

from rl4reason.runtime.errors import UserError

_JOIN_SECONDS = 300
# JAX would ask a cloud metadata server for any of these that is missing from the environment.
_MULTISLICE = ("MEGASCALE_COORDINATOR_ADDRESS", "MEGASCALE_NUM_SLICES", "MEGASCALE_SLICE_ID")


class Cluster(NamedTuple):
  """This process's place in a job of several hosts."""

  coordinator: str  # Host 0's ADDRESS:PORT.
  hosts: int
  host_id: int  # On a TPU slice, JAX's process index may differ from it.
  local_devices: list[int] | None = None  # The GPUs to use. None is all that are visible.


def detect_cluster() -> Cluster | None:
  """Returns the job that this process is part of under Slurm or on a TPU slice, if it has peers.

  This uses JAX's own detection, but reads only environment variables. JAX's entry point to it
  would also listen on every interface, and give each Slurm task a single GPU.
  """
  tasks = int(os.getenv("SLURM_STEP_NUM_TASKS", "1"))
  is_slice = "," in os.getenv("TPU_WORKER_HOSTNAMES", "") and "TPU_WORKER_ID" in os.environ
  if tasks == 1 and not is_slice:
    return None
  from jax._src.clusters import GkeTpuCluster, SlurmCluster

  kind = GkeTpuCluster if is_slice else SlurmCluster
  with mock.patch.dict(os.environ, {name: os.getenv(name, "") for name in _MULTISLICE}):
    address = kind.get_coordinator_address(_JOIN_SECONDS, os.getenv("JAX_COORDINATOR_PORT"))
    cluster = Cluster(address, kind.get_process_count(), kind.get_process_id())
  if not is_slice:
    cluster = cluster._replace(coordinator=_reachable(address))
  shares_node = not is_slice and tasks > int(os.getenv("SLURM_STEP_NUM_NODES", tasks))
  if shares_node and "," in os.getenv("CUDA_VISIBLE_DEVICES", ","):
    return cluster._replace(local_devices=[int(os.environ["SLURM_LOCALID"])])
  return cluster


def _reachable(coordinator: str) -> str:
  """Replaces a node's name where it means loopback, as Debian's /etc/hosts makes it on that node.

  The other nodes know the name by the address from which this one would reach them.
  """
  name, _, port = coordinator.rpartition(":")
  with contextlib.suppress(OSError):  # `join` reports a name that does not resolve.
    if not (address := socket.gethostbyname(name)).startswith("127."):
      return coordinator
    if int(os.getenv("SLURM_STEP_NUM_NODES", "1")) > 1:
      nodes = re.sub(r"\[[^\]]*?(\d+)\]", r"\1", os.environ["SLURM_STEP_NODELIST"])
      with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((socket.gethostbyname(nodes.rpartition(",")[2]), int(port)))  # Sends nothing.
        address = probe.getsockname()[0]
    return f"{address}:{port}"
  return coordinator


def join(cluster: Cluster) -> None:
  """Starts `jax.distributed`, and waits for the other hosts."""
  coordinator, hosts, host_id, local_devices = cluster
  name, _, port = coordinator.rpartition(":")
  if not name or not port.isdecimal() or not 0 < int(port) < 2**16:
    raise UserError(f"The coordinator is host 0's ADDRESS:PORT, not '{coordinator}'.")
  if not 0 <= host_id < hosts:
    raise UserError(f"The host's id must be from 0 to {hosts - 1}, not {host_id}.")
  listening_on = name if host_id else _own_address(name)

  import jax

  jax.config.update("jax_enable_preemption_service", False)  # A run handles SIGTERM itself.
  jax.distributed.initialize(
    coordinator, hosts, host_id, local_devices, cluster_detection_method="deactivate",
    initialization_timeout=_JOIN_SECONDS, coordinator_bind_address=f"{listening_on}:{port}",
  )  # fmt: skip


def _own_address(name: str) -> str:
  """Returns the address for host 0 to listen on. A wildcard would let any network join the job."""
  try:
    address = socket.gethostbyname(name)
    socket.create_server((address, 0)).close()
  except OSError as error:
    raise UserError(
      f"Host 0 cannot listen on the coordinator's address {name} ({error}). "
      "Give the IPv4 address of one of its own interfaces."
    ) from None
  if address == "0.0.0.0":
    raise UserError("The coordinator must be one address of host 0, not all of them.")
  if address.startswith("127.") and name not in (address, "localhost"):
    raise UserError(
      f"On host 0 the name {name} means {address}, which no other machine can reach. Give "
      "--coordinator its IP, or 127.0.0.1 if all the hosts are on this machine."
    )
  return address
