"""The manual's config files run, and its tables name every key."""

import re
from pathlib import Path

import pytest

import rl4reason
from benchmarks import tables
from rl4reason.experiments.kinds import check
from rl4reason.experiments.shipped import shipped_configs
from rl4reason.runtime import settings

ROOT = Path(__file__).resolve().parent.parent
PAGES = {
  path: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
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


@pytest.mark.parametrize(
  "code", [x if "extending" in x.id else x._replace(marks=[pytest.mark.slow]) for x in CONFIGS]
)
def test_an_example_trains(code, tmp_path):
  assert code.count("\n") < 40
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


def test_every_public_name_is_documented():
  page = PAGES[ROOT / "docs/api.md"]
  assert [name for name in rl4reason.__all__ if f"`{name}`" not in page] == []
  assert all(getattr(rl4reason, name) for name in rl4reason.__all__)


def test_the_table_of_papers_names_real_configs_and_modules():
  names = re.findall(r"`([\w/.]+)`", PAGES[ROOT / "docs/papers.md"])
  modules = [name for name in names if "/" in name]
  assert modules and [x for x in modules if not (ROOT / "rl4reason" / x).exists()] == []
  assert [x for x in shipped_configs() if x not in names and not x.endswith("_tiny")] == []


def test_the_readme_and_the_results_are_what_their_records_give():
  written = tables.render()
  assert ROOT / "README.md" in written
  assert [x.name for x, text in written.items() if PAGES[x] != text] == [], "Run `make tables`."


def test_links_lead_somewhere():
  def exists(page, link):
    name, _, anchor = link.partition("#")
    target = (page.parent / name).resolve() if name else page
    titles = re.findall(r"(?m)^#+ (.+)", PAGES.get(target, ""))
    anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
    return target.exists() and anchor in ("", *anchors)

  links = [(x, y) for x, text in PAGES.items() for y in re.findall(r"\]\((?!http)([^)]+)", text)]
  assert links and [link for link in links if not exists(*link)] == []


def test_no_folder_hides_a_public_name():
  assert not {path.stem for path in (ROOT / "rl4reason").iterdir()} & set(rl4reason.__all__)
