"""The manual's config files run, and its tables name every key."""

import re
from pathlib import Path

import pytest

import rl4reason
from rl4reason.experiments.kinds import check
from rl4reason.runtime import settings

ROOT = Path(__file__).parent.parent
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
CONFIGS = [
  pytest.param(code, id=f"{path.stem}-{number}")
  for path, text in PAGES.items()
  for number, code in enumerate(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
  if "def get_config" in code
]


def load(code, folder):
  (folder / "mine.py").write_text(code)
  return rl4reason.load_config(folder / "mine.py")


@pytest.mark.parametrize("code", CONFIGS)
def test_an_example_is_a_valid_config(code, tmp_path):
  check(load(code, tmp_path))  # Raises if it is not.


@pytest.mark.slow
@pytest.mark.parametrize("code", CONFIGS)
def test_an_example_trains(code, tmp_path):
  config = load(code, tmp_path)
  config.steps, config.mesh.fsdp, config.model.path = 1, 1, None
  config.sampling.max_new_tokens, config.evaluation.problems = 2, 2
  assert rl4reason.train(config, tmp_path / "run")["steps"] >= 1


@pytest.mark.parametrize("kind", ["Config", "MatwmConfig"])
def test_every_config_key_is_documented(kind):
  keys = settings.flatten(settings.describe(getattr(rl4reason, kind)()))
  manual = "".join(PAGES.values())
  public = [key for key in keys if not key.endswith("class") and not key.startswith("reward.")]
  public = [re.sub(r"\w+\.(?=sampling\.|optimizer\.)", "", key) for key in public]
  assert [key for key in public if f"`{key}`" not in manual] == []


def test_links_lead_somewhere():
  links = [
    path.parent / link
    for path, text in PAGES.items()
    for link in re.findall(r"\]\((?!http)([^)#]+)", text)
  ]
  assert links and [link for link in links if not link.exists()] == []
