"""Time and memory to load 100,000 and 1,000,000 rows of GSM8K's size, in each format."""

import csv
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pyarrow
import pyarrow.parquet

from benchmarks.record import record

_SIZES = (100_000, 1_000_000)
_BATCH = 10_000
# The kernel's own peak, since ru_maxrss would start from this process's.
_LOAD = """
import re, sys, time, rl4reason
load, started = rl4reason.load_examples, time.perf_counter()
count = len(load(sys.argv[1]))
peak = re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]
print(count, time.perf_counter() - started, peak)
"""


def _rows(start: int, end: int) -> Iterator[dict[str, str]]:
  for n in range(start, end):
    question = f"Amy has {n} apples, and she buys {n % 97} more at the market. " * 4 + "How many?"
    working = (
      f"She has {n} + {n % 97} = <<{n}+{n % 97}={n + n % 97}>>{n + n % 97} apples now.\n" * 5
    )
    yield {"question": question, "answer": f"{working}#### {n + n % 97}"}


def _write(path: Path, size: int) -> None:
  if path.suffix == ".parquet":
    schema = pyarrow.Table.from_pylist(list(_rows(0, 1))).schema
    with pyarrow.parquet.ParquetWriter(path, schema) as parquet:
      for start in range(0, size, _BATCH):
        parquet.write_table(pyarrow.Table.from_pylist(list(_rows(start, start + _BATCH))))
    return
  with path.open("w", newline="") as file:
    if path.suffix == ".csv":
      table = csv.DictWriter(file, ["question", "answer"])
      table.writeheader()
      table.writerows(_rows(0, size))
    elif path.suffix == ".jsonl":
      file.writelines(json.dumps(row) + "\n" for row in _rows(0, size))
    else:
      file.writelines("[,"[n > 0] + json.dumps(row) for n, row in enumerate(_rows(0, size)))
      file.write("]")


def main() -> None:
  figures = {}
  for suffix in ("jsonl", "json", "csv", "parquet"):
    seconds = []
    for size in _SIZES:
      with tempfile.TemporaryDirectory() as folder:
        _write(path := Path(folder) / f"rows.{suffix}", size)
        count, taken, peak = subprocess.check_output([sys.executable, "-c", _LOAD, path]).split()
      if int(count) != size:
        raise RuntimeError(f"Read {int(count)} of {size} rows from {suffix}.")
      seconds.append(float(taken))
    figures[suffix] = {
      "seconds": [round(x, 1) for x in seconds],
      "ratio": round(seconds[1] / seconds[0], 1),
      "peak_gb": round(int(peak) * 1024 / 1e9, 2),
    }
  record("reading", "make bench-reading", {"rows": _SIZES, **figures})


if __name__ == "__main__":
  main()
