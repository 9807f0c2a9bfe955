"""Builds a wheel from the installed rl4reason, since the package is on no index."""

import base64
import hashlib
import importlib.metadata
import io
import zipfile
from pathlib import Path

import rl4reason
from rl4reason.experiments.shipped import shipped_configs
from rl4reason.runtime.errors import UserError

_WHEEL = "Wheel-Version: 1.0\nGenerator: rl4reason\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def installed_wheel() -> tuple[str, bytes]:
  """Returns the wheel's file name and content. The same code always gives the same bytes."""
  try:
    installed = importlib.metadata.distribution("rl4reason")
  except importlib.metadata.PackageNotFoundError:
    raise UserError("A launcher needs rl4reason to be installed. Run: pip install -e .") from None
  package = Path(rl4reason.__file__).parent
  sources = [x for x in sorted(package.rglob("*")) if x.suffix in (".py", ".pyi", ".typed")]
  files = {f"rl4reason/{x.relative_to(package)}": x.read_bytes() for x in sources}
  files |= {f"rl4reason/configs/{x.name}": x.read_bytes() for x in shipped_configs().values()}

  name = f"rl4reason-{installed.version}"
  headers = ["Metadata-Version: 2.1", "Name: rl4reason", f"Version: {installed.version}"]
  headers += [f"Provides-Extra: {x}" for x in installed.metadata.get_all("Provides-Extra") or ()]
  headers += [f"Requires-Dist: {x}" for x in installed.requires or ()]
  info = {"METADATA": "\n".join([*headers, ""]), "WHEEL": _WHEEL}
  info["entry_points.txt"] = installed.read_text("entry_points.txt") or ""
  files |= {f"{name}.dist-info/{file}": text.encode() for file, text in info.items()}
  record = [f"{path},sha256={_digest(data)},{len(data)}\n" for path, data in files.items()]
  files[f"{name}.dist-info/RECORD"] = "".join([*record, f"{name}.dist-info/RECORD,,\n"]).encode()

  with zipfile.ZipFile(content := io.BytesIO(), "w") as wheel:
    for path, data in files.items():
      wheel.writestr(zipfile.ZipInfo(path), data)
  return f"{name}-py3-none-any.whl", content.getvalue()


def _digest(data: bytes) -> str:
  return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
