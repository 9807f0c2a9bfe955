"""Self-contained HTML pages. Values are escaped, and a page can fetch nothing."""

import base64
import hashlib
from pathlib import Path
from typing import Any

import jinja2

from rl4reason.runtime.files import make_folder, write_bytes

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'{}">
"""


def write_html(path: Path, template: str, *, script: str = "", **values: Any) -> None:
  """Renders the Jinja `template` with `values` to `path`.

  The template starts with its <title>. `script` is the only code that the page is allowed to run.
  """
  checksum = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
  head = _HEAD.format(f"; script-src 'sha256-{checksum}'" if script else "")
  page = jinja2.Environment(autoescape=True).from_string(head + template).render(values)
  page += f"<script>{script}</script></html>" if script else "</html>"
  make_folder(path.parent)
  write_bytes(path, page.encode(errors="replace"))
