"""Installs rl4reason, with configs/ as `rl4reason.configs`, and the launchers as `launch`."""

import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
VERSION = re.findall(r'__version__ = "(.+)"', (HERE / "rl4reason/__init__.py").read_text())[0]
MARL = ["jaxmarl>=0.2", "mpe2>=1.2", "pettingzoo[butterfly]>=1.28"]
GCS = ["gcsfs>=2025.2"]
ROBOT = ["av>=13"]
SERVE = ["starlette>=1.0", "uvicorn>=0.35"]
AGENTS = ["openai>=2.7", *SERVE]
SEARCH = ["pandas>=2.2", "scikit-learn>=1.6"]

setup(
  name="rl4reason",
  version=VERSION,
  description="Teach language models to reason with reinforcement learning, in JAX.",
  long_description=(HERE / "README.md").read_text(encoding="utf-8"),
  long_description_content_type="text/markdown",
  python_requires=">=3.11",
  packages=[*find_packages(include=["rl4reason", "rl4reason.*"]), "rl4reason.configs", "launch"],
  package_dir={"rl4reason": "rl4reason", "rl4reason.configs": "configs", "launch": "launch"},
  package_data={"rl4reason": ["py.typed", "__init__.pyi", "evaluation/reporting/page.*"]},
  entry_points={"console_scripts": ["rl4reason = rl4reason.cli.main:main"]},
  install_requires=[
    "absl-py>=2.1",
    "chardet>=7.8",
    "etils[epath]>=1.13",
    "filelock>=3.13",
    "flax>=0.12.8",
    "google-crc32c>=1.5",
    "httpx>=0.28",
    "huggingface-hub>=1.0",
    "importlib-resources>=6",  # tensorflow-datasets needs it, but does not say so.
    "jax>=0.10.2,<0.13",  # We use three of its private names. See `make test-newest`.
    "jinja2>=3.1",
    "markdown-it-py>=3",
    "math-verify>=0.9,<0.10",
    "matplotlib>=3.8",
    "mpmath>=1.3",
    "numpy>=2.0",
    "optax>=0.2.6",
    "orbax-checkpoint>=0.12.13",
    "pillow>=10.4",
    "pyarrow>=15",
    "pydantic>=2.9",
    "pyyaml>=6",
    "rich>=13",
    "safetensors>=0.8",
    "scipy>=1.13",
    "sympy>=1.13",
    "tenacity>=9",
    "tensorboardX>=2.6.4",
    'tensorflow-datasets>=4.9.10; python_version < "3.15"',  # array-record has no newer wheels.
    "tokenizers>=0.22",
    "tqdm>=4.66",
    "transformers>=5.27,<6",
  ],
  extras_require={
    "agents": AGENTS,
    "colab": ["ipykernel>=6", "nbclient>=0.10"],  # To run the notebooks.
    "cuda": ["jax[cuda13]"],
    "cuda12": ["jax[cuda12]"],  # For NVIDIA's drivers before 580.
    "datasets": ["datasets>=4"],
    "docs": ["furo", "myst-parser>=4", "sphinx>=8"],  # To build the manual as a site.
    "gcs": GCS,
    "gym": ["reasoning-gym>=0.1.25"],
    "marl": MARL,
    "openenv": ["websockets>=15"],
    "robot": ROBOT,
    "search": SEARCH,
    "serve": SERVE,
    "tpu": ["jax[tpu]", *GCS],
    "wandb": ["wandb>=0.19"],
    # torch is the reference that logits are checked against; the library never imports it.
    "test": [
      "datasets>=4",
      "openai-agents>=0.30",
      "openenv>=0.10",
      "peft>=0.17",
      "playwright>=1.50",  # It drives Debian's chromium, and downloads no browser.
      "pytest>=8",
      "pytest-xdist>=3.8",
      "reasoning-gym>=0.1.25",
      "scipy>=1.13",
      "torch==2.13.0",
      "wandb>=0.19",
      "zstandard>=0.23",  # JAX then compresses its compilation cache faster than with zlib.
      *AGENTS,
      *GCS,
      *MARL,
      *ROBOT,
      *SEARCH,
    ],
    "lint": ["import-linter>=2.6", "mypy>=1.11", "ruff>=0.12"],
  },
)
