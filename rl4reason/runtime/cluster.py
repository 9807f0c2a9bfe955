"""Connects the hosts of a multi-host job, and ends them all with a clear error if one is lost.

JAX's own heartbeat also notices a lost host, but it then aborts the process with a C++ stack
trace, which Python cannot catch. So each host keeps a second connection to host 0, on the port
after the coordinator's, and a thread exits with a short message as soon as that connection drops.
"""

import contextlib
import logging
import os
import selectors
import socket
import sys
import threading
import time
from collections.abc import Iterator

from rl4reason.runtime.errors import UserError

_JOIN_SECONDS = 300
_GREETING_SECONDS = 10  # How long host 0 waits for a new connection to send its host id.
_LEAVING = b"bye"
_log = logging.getLogger(__name__)


@contextlib.contextmanager
def joined(coordinator: str, hosts: int, host_id: int) -> Iterator[None]:
  """Starts `jax.distributed`, and watches the other hosts while the block runs.

  JAX's detection of clusters is turned off, so no cloud metadata server is contacted.

  Args:
    coordinator: host 0's ADDRESS:PORT. The next port is used too.
    hosts: the number of processes in the job.
    host_id: this process's index, from 0.
  """
  name, _, port = coordinator.rpartition(":")
  if not name or not port.isdecimal() or not 0 < int(port) < 65535:
    raise UserError(f"The coordinator is host 0's ADDRESS:PORT, not '{coordinator}'.")
  if not 0 <= host_id < hosts:
    raise UserError(f"The host's id must be from 0 to {hosts - 1}, not {host_id}.")
  listening_on = name if host_id else _own_address(name)
  address = listening_on, int(port) + 1
  peers = _connect(address, host_id) if host_id else _accept(address, hosts)
  watcher = threading.Thread(target=_watch, args=(peers,), daemon=True)
  watcher.start()

  import jax

  jax.config.update("jax_enable_preemption_service", False)  # A run handles SIGTERM itself.
  jax.distributed.initialize(
    coordinator,
    hosts,
    host_id,
    cluster_detection_method="deactivate",
    coordinator_bind_address=f"{listening_on}:{port}",
  )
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
    _log.warning("Here %s means %s, which no other machine can reach. Give its IP.", name, address)
  return address


def _accept(address: tuple[str, int], hosts: int) -> dict[socket.socket, int]:
  peers: dict[socket.socket, int] = {}
  with socket.create_server(address) as server:
    server.settimeout(_JOIN_SECONDS)
    while missing := set(range(1, hosts)) - set(peers.values()):
      try:
        peer = server.accept()[0]
      except TimeoutError:
        raise UserError(f"Hosts {sorted(missing)} did not join in {_JOIN_SECONDS} s.") from None
      peer.settimeout(_GREETING_SECONDS)
      with contextlib.suppress(OSError):
        if (number := int.from_bytes(peer.recv(4, socket.MSG_WAITALL))) in missing:
          peers[peer] = number
  return peers


def _connect(address: tuple[str, int], host_id: int) -> dict[socket.socket, int]:
  deadline = time.monotonic() + _JOIN_SECONDS
  while True:
    try:
      peer = socket.create_connection(address, _JOIN_SECONDS)
    except OSError as error:
      if time.monotonic() > deadline:
        raise UserError(f"Cannot reach host 0 at {address[0]}:{address[1]}: {error}.") from None
      time.sleep(0.2)
    else:
      peer.sendall(host_id.to_bytes(4))
      return {peer: 0}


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
