import collections
import itertools
import random
import threading
import time

import pytest

from rl4reason.ml_master.coder import CoderContext, Proposal, parsed
from rl4reason.ml_master.grammar import Pipelines, Proposer, _choices_in
from rl4reason.ml_master.metrics import METRICS, medal_ranks, standing
from rl4reason.ml_master.search import Budget, Search
from rl4reason.ml_master.tree import Node, Result, Tree, TreeConfig, exploration
from rl4reason.workdirs.kinds import SearchWorkdir

BUG = Result(fault="it failed")


def grown(results, lower=False, **settings):
  tree = Tree(TreeConfig(**settings), 500, lower_is_better=lower)
  for result in results:
    tree.add(tree.reserve(), result if result is BUG else Result(metric=result))
  return tree


def test_uct_as_exploration_decays():
  parent = Node(0, visits=10)
  children = [Node(1, parent, reward=q, visits=n) for q, n in ((7, 6), (1, 3), (0, 1))]
  expected = {
    44: [2.0426, 1.5721, 2.1456],
    100: [1.7019, 1.0903, 1.3111],
    137: [1.4764, 0.7714, 0.7587],
  }
  for nodes, values in expected.items():
    c = exploration(nodes, 500, TreeConfig())
    assert [x.uct(c) for x in children] == pytest.approx(values, abs=1e-4)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_rollout_ends_at_its_fourth_failure(sign):
  scores = [sign * x for x in (0.80, 0.83, 0.82, 0.83, 0.81, 0.825)]
  assert grown(scores[:-1], sign < 0).nodes[0].visits == 0
  tree = grown(scores, sign < 0)
  assert [(x.visits, x.reward) for x in tree.nodes] == [(1, 1)] * 7
  assert (tree.best.number, tree.nodes[6].is_terminal, tree.reserve().number) == (2, True, 0)


def test_debugging_ends_a_rollout_at_depth_three_or_at_a_repair():
  tree = grown([BUG] * 4, drafts=1)
  assert (tree.nodes[0].visits, tree.nodes[0].reward, tree.nodes[4].debug_depth) == (1, -1, 3)
  tree.add(tree.reserve(), Result(metric=0))
  assert [x.is_repaired for x in tree.nodes] == [False, True, True, True, True, False]
  assert (tree.nodes[0].visits, tree.nodes[0].reward, tree.best.number) == (2, 0, 5)
  assert grown([BUG] * 21, drafts=1).reserve() is None


def test_the_papers_backup_follows_every_node():
  root = grown([BUG, 0.5, 0.4], backup="node").nodes[0]
  assert (root.visits, root.reward) == (3, -1 + 2 + 0)


def test_medals():
  ranks = [medal_ranks(n) for n in (1, 50, 120, 500, 2000)]
  assert ranks == [(1, 1, 1), (5, 10, 20), (10, 24, 48), (11, 50, 100), (14, 100, 200)]
  errors = list(range(1, 51))
  found = [standing(x, errors) for x in (5.000001, 5.1, 20, 25.5)]
  assert [(x["medal"], x["above_median"]) for x in found] == [
    ("gold", True),
    ("silver", True),
    ("bronze", True),
    (None, False),
  ]
  assert standing(46, errors[::-1])["medal"] == "gold"


@pytest.mark.parametrize("seed", range(3))
def test_parallel_workers_keep_the_tree_whole_and_a_journal_rebuilds_it(tmp_path, seed):
  def new_search():
    return Search(
      Tree(TreeConfig(), 150, lower_is_better=False), Budget(150), SearchWorkdir(tmp_path), seed
    )

  search, lock, busy, most, sizes = (
    new_search(),
    threading.Lock(),
    collections.Counter(),
    [0, 0],
    [],
  )

  def coder(brief, seed):
    sizes.append(len(brief.prompt("task", "data", in_thought=False)[0]))
    draft = brief.parent.plan or f"{seed:010}"
    return Proposal(draft, "code" if seed % 10 else "")

  def execute(proposal, seconds):
    with lock:
      busy[proposal.plan] += 1
      most[:] = max(most[0], busy[proposal.plan]), max(most[1], busy.total())
    if next(executed) < 2:
      first_two.wait(timeout=60)  # So two are certain to run at once.
    time.sleep(0.002)
    with lock:
      busy[proposal.plan] -= 1
    metric = rng.random()
    return Result(
      proposal.plan, "code", "out", *(("bug", None) if metric < 0.4 else (None, metric))
    ), None

  rng, executed, first_two = random.Random(seed), itertools.count(), threading.Barrier(2)
  search.run(coder, execute, workers=4)
  nodes = search.tree.nodes
  assert len(search.rows) == 150 > len(nodes) - 1 and len(nodes[0].children) == 5
  assert most[0] == 1 < most[1]  # One worker to a draft, and several at once.
  for node in nodes[1:]:
    assert len(node.children) <= (0 if node.is_terminal else 1 if node.is_buggy else 3)
    assert node.visits - sum(x.visits for x in node.children) in (0, 1) and not node.reserved
  # In any order of the threads, a prompt has one parent and at most 4 other attempts.
  assert max(sizes) < 700

  def state(tree):
    return [
      (x.visits, x.reward, x.failures, x.goes_on, x.is_terminal, x.result) for x in tree.nodes
    ]

  again = new_search().tree
  assert (
    state(again) == state(search.tree) and again.reserve().number == search.tree.reserve().number
  )


def test_memory_is_the_parent_and_its_children_alone_and_is_bounded():
  tree = Tree(TreeConfig(), 50, lower_is_better=False)
  old = tree.add(tree.nodes[0], Result("old plan", "old code", metric=1))
  parent = tree.add(old, Result("plan", "parent code" * 10**5, "parent output" * 10**5, metric=2))
  tree.add(parent, Result("sibling plan" * 10**5, "sibling code", metric=3))
  prompt, start = CoderContext.of(parent).prompt("task", "data", in_thought=False)
  assert [
    x in prompt
    for x in ("parent code", "parent output", "sibling plan", "sibling code", "old plan")
  ] == [1, 1, 1, 0, 0]
  assert len(prompt) < 25_000 and not start
  prompt, start = CoderContext.of(parent).prompt("task", "data", in_thought=True)
  assert start.startswith("<think>") and "parent code" in start and "parent code" not in prompt


@pytest.mark.parametrize(
  ("reply", "expected"),
  [
    ("Plan.\r\n```python\r\nx = 1\r\n```", ("Plan.", "x = 1\n")),
    (
      "<think>```\nno\n```\n</think>Plan.\n```sh\nlonger one\n```\n```\nx\n```",
      ("Plan.\n```sh\nlonger one\n```", "x\n"),
    ),
    ("<think>Cut off.\n```python\nx\n```", None),
    ("Plan.\n```python\nx = ", None),
    ("```python\nx\n```", None),
    ("", None),
  ],
)
def test_a_reply_needs_a_plan_and_a_script(reply, expected):
  assert parsed(reply) == expected


def test_a_change_that_did_not_help_is_undone_by_the_next():
  grammar = Pipelines(("id",), ("y",), METRICS["rmse"])
  tree, proposer = Tree(TreeConfig(), 50, lower_is_better=True), Proposer(grammar)
  for seed, loss in enumerate([1, 2, 3, 4]):
    parent = tree.reserve()
    tree.add(parent, Result(*proposer(CoderContext.of(parent), seed)[:2], metric=loss))
  first, *later = (_choices_in(node.result.plan) for node in tree.nodes[1:])
  assert [sum(x[key] != first[key] for key in first) for x in later] == [1, 1, 1]
  assert "score is 1." in CoderContext.of(tree.nodes[3]).prompt("task", "data", in_thought=False)[0]
