"""A stand-in for an OpenAI-compatible server, on loopback."""

import contextlib
import http.server
import json
import threading
import time
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def serving(reply: str, seconds: float = 0) -> Iterator[tuple[str, list[Any]]]:
  """Yields the URL of a server that gives `reply` after a delay, and a list of its requests."""
  requests = []

  class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self) -> None:
      body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
      requests.append((dict(self.headers), body))
      time.sleep(seconds)
      self.send_response(200)
      self.end_headers()
      choice = {"message": {"content": reply}, "finish_reason": "stop"}
      self.wfile.write(json.dumps({"choices": [choice]}).encode())

    def log_message(self, *_: Any) -> None:
      pass

  class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 512

  with Server(("127.0.0.1", 0), Handler) as server:
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
      yield f"http://127.0.0.1:{server.server_port}/v1", requests
    finally:
      server.shutdown()
