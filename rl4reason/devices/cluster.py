"""Connects the hosts of a multi-host job, and ends them all with a clear error if one is lost.

JAX's own heartbeat also notices a lost host, but it then aborts the process with a C++ stack
trace, which Python cannot catch. So each host tries to keep a second connection to host 0, on the
port after the coordinator's, and a thread exits with a short message as soon as that connection
drops. A job runs without that connection where the port is closed.
"""

import contextlib
import logging
import os
import re
import selectors
import socket
import sys
import threading
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

from rl4reason.runtime.errors import UserError

_JOIN_SECONDS = 300
_WATCH_SECONDS = 5  # How long the hosts try to make their second connections.
_WELCOME, _LEAVING = b"rl4", b"bye"
# JAX would ask a cloud metadata server for any of these that is missing from the environment.
_MULTISLICE = ("MEGASCALE_COORDINATOR_ADDRESS", "MEGASCALE_NUM_SLICES", "MEGASCALE_SLICE_ID")

_log = logging.getLogger(__name__)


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
  with contextlib.suppress(OSError):  # `joined` reports a name that does not resolve.
    if not (address := socket.gethostbyname(name)).startswith("127."):
      return coordinator
    if int(os.getenv("SLURM_STEP_NUM_NODES", "1")) > 1:
      nodes = re.sub(r"\[[^\]]*?(\d+)\]", r"\1", os.environ["SLURM_STEP_NODELIST"])
      with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((socket.gethostbyname(nodes.rpartition(",")[2]), int(port)))  # Sends nothing.
        address = probe.getsockname()[0]
    return f"{address}:{port}"
  return coordinator


@contextlib.contextmanager
def joined(cluster: Cluster) -> Iterator[None]:
  """Starts `jax.distributed`, and watches the other hosts while the block runs."""
  coordinator, hosts, host_id, local_devices = cluster
  name, _, port = coordinator.rpartition(":")
  if not name or not port.isdecimal() or not 0 < int(port) < 2**16:
    raise UserError(f"The coordinator is host 0's ADDRESS:PORT, not '{coordinator}'.")
  if not 0 <= host_id < hosts:
    raise UserError(f"The host's id must be from 0 to {hosts - 1}, not {host_id}.")
  listening_on = name if host_id else _own_address(name)
  address = listening_on, int(port) + 1

  import jax

  jax.config.update("jax_enable_preemption_service", False)  # A run handles SIGTERM itself.
  with contextlib.ExitStack() as stack:
    server = None
    with contextlib.suppress(OSError, OverflowError):
      server = None if host_id else stack.enter_context(socket.create_server(address))
    jax.distributed.initialize(
      coordinator,
      hosts,
      host_id,
      local_devices,
      cluster_detection_method="deactivate",
      initialization_timeout=_JOIN_SECONDS,
      coordinator_bind_address=f"{listening_on}:{port}",
    )
    peers = _connect(address, host_id) if host_id else _accept(server, hosts) if server else {}
  if not host_id and len(peers) < hosts - 1:
    _log.info("Port %d is closed, so only JAX's own heartbeat will notice a lost host.", address[1])
  watcher = threading.Thread(target=_watch, args=(peers,), daemon=True)
  watcher.start()
  try:
    yield
  except (jax.errors.JaxRuntimeError, ValueError):
    watcher.join(1)  # If a lost host is the cause, the watcher says so and exits.
    raise
  finally:
    for peer in peers:
      with contextlib.suppress(OSError):
        peer.sendall(_LEAVING)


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


def _accept(server: socket.socket, hosts: int) -> dict[socket.socket, int]:
  """Returns the connections of the hosts that reach `server` in time, each with the host's id."""
  peers: dict[socket.socket, int] = {}
  server.settimeout(_WATCH_SECONDS)
  with contextlib.suppress(OSError):
    while missing := set(range(1, hosts)) - set(peers.values()):
      peer = server.accept()[0]
      peer.settimeout(_WATCH_SECONDS)
      if (number := int.from_bytes(peer.recv(4, socket.MSG_WAITALL))) in missing:
        peer.sendall(_WELCOME)
        peers[peer] = number
  return peers


def _connect(address: tuple[str, int], host_id: int) -> dict[socket.socket, int]:
  """Returns the connection to host 0, or none if the port is closed or is another program's."""
  with contextlib.suppress(OSError, OverflowError):
    peer = socket.create_connection(address, _WATCH_SECONDS)
    peer.sendall(host_id.to_bytes(4))
    if peer.recv(len(_WELCOME), socket.MSG_WAITALL) == _WELCOME:
      return {peer: 0}
    peer.close()
  return {}


def _watch(peers: dict[socket.socket, int]) -> None:
  with selectors.DefaultSelector() as selector:
    for peer, number in peers.items():
      selector.register(peer, selectors.EVENT_READ, number)
    while selector.get_map():
      for key, _ in selector.select():
        peer, said = next(peer for peer in peers if peer is key.fileobj), b""
        with contextlib.suppress(OSError):
          said = peer.recv(len(_LEAVING))
        if said != _LEAVING:
          _give_up(key.data)
        selector.unregister(peer)


def _give_up(lost: int) -> None:
  print(
    f"error: Host {lost} of this job has gone. Run the same command on every host again, "
    "to resume from the last checkpoint.",
    file=sys.stderr,
    flush=True,
  )
  os._exit(1)  # An orderly exit would wait for the lost host.
