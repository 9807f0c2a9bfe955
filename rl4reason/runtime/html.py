"""Self-contained HTML pages. Values are escaped, and a page can neither run nor fetch anything."""

from pathlib import Path
from typing import Any

import jinja2

from rl4reason.runtime.files import make_folder, write_bytes

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
"""


def write_html(path: Path, template: str, **values: Any) -> None:
  """Renders the Jinja `template` with `values` to `path`. The template starts with its <title>."""
  page = jinja2.Environment(autoescape=True).from_string(f"{_HEAD}{template}</html>")
  make_folder(path.parent)
  write_bytes(path, page.render(values).encode(errors="replace"))
