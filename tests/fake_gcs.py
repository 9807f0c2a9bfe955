"""The part of Cloud Storage's JSON API that gcsfs, TensorStore and Orbax use, on loopback.

Like the real one it has no folders and no appends, and it honours ifGenerationMatch.
"""

import base64
import contextlib
import hashlib
import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c

BUCKET = "bucket"


class Handler(BaseHTTPRequestHandler):
  protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

  def handle_any(self):
    url = urlsplit(self.path)
    self.query = dict(parse_qsl(url.query))
    self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
    with self.server.lock:
      if url.path.startswith("/batch"):
        return self.delete_batch()
      bucket, objects, name = re.search(r"/b/([^/]+)(/o)?/?(.*)", url.path).groups()
      if bucket != BUCKET:
        return self.reply(404)
      if not objects:
        return self.reply(200, {"kind": "storage#bucket", "name": BUCKET})
      if url.path.startswith("/upload"):
        return self.upload()
      return self.one(unquote(name)) if name else self.listing()

  do_GET = do_POST = do_PUT = do_DELETE = handle_any

  def one(self, name):
    if self.conflicts(name):
      return self.reply(412)
    if name not in self.server.objects:
      return self.reply(404)
    data, generation = self.server.objects[name]
    if self.command == "DELETE":
      del self.server.objects[name]
      return self.reply(204, b"")
    if self.query.get("alt") != "media":
      return self.reply(200, self.describe(name))
    if self.query.get("ifGenerationNotMatch") == str(generation):
      return self.reply(304, b"")
    headers = {"x-goog-generation": generation}
    if not (span := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
      return self.reply(200, data, headers)
    start = int(span[1]) if span[1] else max(0, len(data) - int(span[2]))
    part = data[start : int(span[2]) + 1 if span[1] and span[2] else None]
    headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
    return self.reply(206 if part else 416, part, headers)

  def listing(self):
    prefix, folders, items = self.query.get("prefix", ""), set(), []
    for name in sorted(name for name in self.server.objects if name.startswith(prefix)):
      head, slash, _ = name[len(prefix) :].partition("/")
      if slash and "delimiter" in self.query:
        folders.add(f"{prefix}{head}/")
      else:
        items.append(self.describe(name))
    self.reply(200, {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)})

  def upload(self):
    name, data, uploads = self.query.get("name"), self.body, self.server.uploads
    if number := self.query.get("upload_id"):
      name = uploads[number][0]
      uploads[number][1] += data
      data = uploads[number][1]
      if self.headers.get("Content-Range", "").endswith("*"):
        return self.reply(308, b"", {"Range": f"bytes=0-{len(data) - 1}"})
    elif self.query["uploadType"] == "resumable":
      number = str(next(self.server.counter))
      uploads[number] = [name or json.loads(data)["name"], b""]
      where = f"http://{self.headers['Host']}/upload/storage/v1/b/{BUCKET}/o?upload_id={number}"
      return self.reply(200, b"", {"Location": where})
    elif self.query["uploadType"] == "multipart":
      boundary = self.headers["Content-Type"].partition("boundary=")[2].strip('"').encode()
      about, data = (
        re.split(rb"\r?\n\r?\n", part, maxsplit=1)[1]
        for part in re.split(rb"(?:^|\n)--" + re.escape(boundary), data)[1:3]
      )
      name = json.loads(about)["name"]
    if self.conflicts(name):
      return self.reply(412)
    self.server.objects[name] = data, next(self.server.counter)
    return self.reply(200, self.describe(name))

  def delete_batch(self):
    names = re.findall(r"DELETE \S+/o/([^\s?]+)", self.body.decode())
    found = [self.server.objects.pop(unquote(name), None) for name in names]
    parts = (
      f"--part\r\n\r\nHTTP/1.1 {'204 No Content' if x else '404 Not Found'}\r\n" for x in found
    )
    content = {"Content-Type": "multipart/mixed; boundary=part"}
    self.reply(200, ("".join(parts) + "--part--").encode(), content)

  def conflicts(self, name):
    generation = self.server.objects.get(name, (b"", 0))[1]
    return int(self.query.get("ifGenerationMatch", generation)) != generation

  def describe(self, name):
    data, generation = self.server.objects[name]
    return {
      "kind": "storage#object",
      "bucket": BUCKET,
      "name": name,
      "size": str(len(data)),
      "generation": str(generation),
      "md5Hash": base64.b64encode(hashlib.md5(data).digest()).decode(),
      "crc32c": base64.b64encode(google_crc32c.Checksum(data).digest()).decode(),
      **dict.fromkeys(("timeCreated", "updated"), "2020-01-01T00:00:00.000Z"),
    }

  def reply(self, status, body=None, headers=None):
    if not isinstance(body, bytes):
      body = json.dumps(body or {"error": {"code": status, "message": "Refused."}}).encode()
      headers = {"Content-Type": "application/json"}
    self.send_response(status)
    for name, value in {"Content-Length": len(body), **(headers or {})}.items():
      self.send_header(name, value)
    self.end_headers()
    self.wfile.write(body)

  def log_message(self, *args):
    pass


@contextlib.contextmanager
def serving():
  """Yields the objects by name, and the variables that send every client here with no login."""
  with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
    server.objects, server.uploads = {}, {}
    server.counter, server.lock = itertools.count(1), threading.Lock()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    yield (
      server.objects,
      {
        **dict.fromkeys(("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"), url),
        **dict.fromkeys(("FSSPEC_GCS_TOKEN", "GOOGLE_AUTH_TOKEN_FOR_TESTING"), "anon"),
        "NO_GCE_CHECK": "true",
        "GCE_METADATA_ROOT": "127.0.0.1:1",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
      },
    )
    server.shutdown()
