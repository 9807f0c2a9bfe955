"""The report's page, in a real browser."""

import shutil

import pytest

import rl4reason
from rl4reason.evaluation.reporting import page as writer

report_page = pytest.importorskip("benchmarks.speed.report_page")
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
HOSTILE = "</template></script><img src=x onerror=\"document.title='run'\">"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
  folder = tmp_path_factory.mktemp("page")
  report_page.made_up_run(folder / "run", 5, HOSTILE)
  rl4reason.report(folder, folder / "report.html")
  return folder


@pytest.fixture(scope="module")
def browser():
  with report_page.browser() as tab:
    yield tab


@pytest.fixture
def tab(browser, folder):
  errors = []
  browser.on("pageerror", lambda error: errors.append(error))
  browser.goto("about:blank")
  browser.goto((folder / "report.html").as_uri())
  browser.get_by_text("1,000 of 1,000").wait_for()
  yield browser
  assert not errors


def column(tab, name):
  place = tab.locator("#found th").all_text_contents().index(name) + 1
  return tab.locator(f"#found td:nth-child({place})").all_text_contents()


def test_high_reward_but_wrong_is_what_the_files_hold_and_outlasts_a_reload(tab, folder):
  rows = list(rl4reason.read_rollouts(folder / "run"))
  tab.click("#suspects")
  tab.fill("[name=low]", "0.75")
  expected = sorted(
    (x for x in rows if not x["right"] and x["reward"] >= 0.75), key=lambda x: -x["reward"]
  )
  tab.reload()
  tab.get_by_text(f"{len(expected)} of 1,000").wait_for()
  assert column(tab, "Response") == [x["response"] for x in expected[:50]]
  tab.click("#later")
  assert column(tab, "Response") == [x["response"] for x in expected[50:100]] != []
  assert tab.title() == "rl4reason report" and not tab.locator("#found img").count()


def test_a_search_finds_a_question_and_a_step_opens_its_group(tab):
  tab.fill("[name=text]", "IS IT 115?")
  assert column(tab, "Step") == ["5"] * 8
  tab.click("#clear")
  tab.select_option("[name=order]", "lowest first")
  tab.locator("#found a").first.click()
  rewards = list(map(float, column(tab, "Reward")))
  assert column(tab, "Step") == ["1"] * 8 and rewards == sorted(rewards, reverse=True)


def test_a_users_own_metric_is_plotted(tab):
  tab.select_option("#metric", "mine")
  points = tab.locator("#plot polyline").get_attribute("points").split()
  heights = [float(point.split(",")[1]) for point in points]
  shares = [(heights[0] - y) / (heights[0] - heights[-1]) for y in heights]
  assert shares == pytest.approx([(n * n - 1) / 24 for n in range(1, 6)])


def test_a_large_run_is_thinned_to_evenly_spaced_steps(browser, folder, monkeypatch):
  monkeypatch.setattr(writer, "_ROLLOUT_CHARACTERS", 500_000)
  rl4reason.report(folder, folder / "thin.html")
  browser.goto((folder / "thin.html").as_uri() + "#first=2&last=4")
  browser.get_by_text("200 of 600").wait_for()
  assert set(column(browser, "Step")) == {"3"} and "evenly spaced" in browser.inner_text("body")
