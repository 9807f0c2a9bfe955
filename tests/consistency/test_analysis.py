import pytest

from benchmarks.experiments import consistency as stored
from benchmarks.experiments import first_errors, planted
from rl4reason import Consistency, Example, Response
from rl4reason.consistency import live
from rl4reason.consistency.equations import EquationReader
from rl4reason.rewards.scoring import score_group
from tests import shared

DUCKS = (
  "Ducks lay 16 eggs. She eats three, bakes with four, and sells the rest for $2 each. How much?"
)
ROUTES = ["16-3=13 13-4=9 9*2=18", "16-3-4=9 2*9=18", "16-3=13 13*2=26", "3+4=7 16-7=9 9*2=18"]
MARKED = [
  "".join(f"So <<{x}>>\n" for x in route.split()) + f"#### {route[-2:]}" for route in ROUTES
]


def faults(question, *texts, **options):
  reading = Consistency(**options).analyse(question, texts).readings[0]
  assert reading.steps
  return [(step.text, *step.faults) for step in reading.steps if step.faults]


def test_the_scores_of_four_solutions():
  found = Consistency("####", "structure").analyse(DUCKS, MARKED)
  scores = [x for r in found.readings for x in (*r.agreement[:3], r.agreement.structure)]
  expected = [0.5556, 0.3889, 0.4167, 0.4537, 0.6667, 0.4, 0.4167, 0.4944]
  assert scores == pytest.approx([*expected, *[0.1667] * 4, 0.4444, 0.2778, 0, 0.2407], abs=1e-4)
  assert list(found.votes.values()) == pytest.approx([4.1889, 1.1667], abs=1e-4)
  row = found.as_json()
  figures = [row[name] for name in ("entropy", "consistency", "stability")]
  assert figures == pytest.approx([0.5623, 0.4666, 0.8268], abs=1e-4)
  assert (row["answer"], row["best_response"]) == ("18", 1)
  assert (2, "So <<13*2=26>>") in [(x["response"], x["text"]) for x in row["suspect_steps"]]


def test_wording_and_the_order_of_independent_steps_do_not_matter():
  texts = [
    "Pens cost 3 x $4 = $12. Books cost 2 books * $7.50/book = $15.00, so 12 + 15 = 27 in all.",
    "**Books:** \\[ 7.5 \\times 2 = 15 \\]\n"
    "- Pens: \\(4 \\cdot 3 \\text{ pens} = \\$12\\)\n$15 + 12 = \\boxed{27}$",
  ]
  assert [x.agreement[:3] for x in Consistency().analyse("?", texts).readings] == [(1, 1, 1)] * 2


@pytest.mark.parametrize(
  ("text", "verdicts"),
  [
    ("He pays 20% of $1,500 = $300.", [True]),
    (r"$\frac{3}{4} \times 10 = \frac{15}{2} = 7.5$", [True, True]),
    ("That is 10/3 = 3.33 each, or 10/3 \u2248 3.4.", [True, True]),
    ("So 10/3 = 3.5", [False]),
    ("1 1/2 hours + 2 hours = 3.5 hours", [True]),
    ("In 4 weeks she eats 21 * 4 = 85 eggs", [False]),
    ("The share is 15/60 = 25%", [True]),
    ("2(3 + 4) - 2^3 = 6 and -3 * -2 = 6", [True, True]),
    ("x + 3 + 4 = 10, and 2y - 3 * 4 = 9, and 3 * 4 = 2x", []),
    ("So x = 3 + 4 and y = 10.", []),
    ("Let A = (7 - -7 * 4) = (7 - 28) = -21.", [False, True]),
    ("With x = 3, we get y = x + 4 = 8.", [False]),
    ("With x = 3 and y = 4, x * y = 3 * 5 = 15", [False, True]),
    ("If x = 3, then y = x + 4 = 7, but x + 4 = 9 is what we need", [True]),
    ("That is 3 + 4 = 7 * 2 = 14.", [True, True]),
    ("6 / 1/2 = 12, and 194/meter \u00d7 490 meters = $94,860", [True, False]),
    (r"\[ 4 \text{ pounds} \times \$0.35/\text{pound} = \$1.45 \]", [False]),
    ("Each pays 1.67 * 600 = 1000 in all", [True]),
    ("1/0 = 3, 9^9^9^9 = 1, = 4, 5 = 5", []),
  ],
)
def test_arithmetic_is_recomputed(text, verdicts):
  assert [x.holds for x in EquationReader().read(text)] == verdicts


@pytest.mark.parametrize(
  "text",
  [
    "2 hours + 30 minutes = 150 minutes",
    "5 * 25 cents = $1.25",
    "The price is $50 + 10% = $55.",
    "Half of 10 + 2 = 7.",
    "3 * 4 = 1 dozen",
    "500 * 4000 = 2 million",
    "2 adults + 3 children = $45",
    "Day 1 + Day 2 + 5 = 30",
    "10 pm + 8 hours = 6 am",
    "2:15 + 0:30 = 2:45",
    "16 - 21 = 32 (mod 37)",
    "3 * 8 = 2 groups of 12",
    r"\sqrt{9} + 4 * 2 = 11, and 3! + 1 + 1 = 8, and f(2) + 3 + 1 = 9",
    "Then 2 + 2 = 5, which is false.",
    "17 / 5 = 3 R 2",
    "2 + 3 = 5 hours 10 minutes - 10 minutes",
    "x = 2 or x = 3, so y = x + 1 = 3",
  ],
)
def test_what_may_be_true_is_never_refuted(text):
  assert False not in [x.holds for x in EquationReader().read(text)]


def test_a_chain_goes_on_in_the_next_row():
  text = "\\begin{align*}\nT &= 12 + 30 \\\\\n&= 43\n\\end{align*}"
  assert faults("Add 12 and 30.", text) == [("&= 43", "false_arithmetic")]


@pytest.mark.parametrize(
  ("steps", "reason"),
  [
    (["Boxes: 32 * 14 = 448.", "Left: 448 - 57 = 391."], "misquoted_given"),
    (["She has 27 boxes.", "So 27 * 14 = 378, and 378 - 57 = 321."], "misquoted_given"),
    (["Left: 232 - 57 = 175."], "unfounded_number"),
    (["Left: 322 - 57 = 265."], None),
  ],
)
def test_a_number_without_a_source_is_the_first_suspect(steps, reason):
  question = "Ann has 23 boxes of 14 pens, and sells 57 pens. How many are left?"
  if reason is None:
    steps = ["Boxes: 23 * 14 = 322.", *steps]
  suspects = Consistency("last-number").check(question, ["\n\n".join(steps)])["suspect_steps"]
  assert [(x["paragraph"], x["reasons"]) for x in suspects[:1]] == [(0, [reason])] * bool(reason)


@pytest.mark.parametrize(("between", "start"), [(".\n\n", 16), (", and ", 0)])
def test_a_result_that_is_carried_forward_wrongly(between, start):
  question = "Ann has 23 boxes of 14 pens, and sells 57 pens. How many are left?"
  row = Consistency("last-number").check(question, [f"23 * 14 = 322{between}232 - 57 = 175."])
  found = [(x["start"], x["reasons"]) for x in row["suspect_steps"]]
  assert found == [(start, ["miscarried_result"])]


def test_the_step_at_which_a_solution_leaves_its_peers():
  question = "Ann has 6 boxes of 4 pens, buys 5 pens and loses 3. How many has she?"
  right = "6 * 4 = 24\n24 + 5 = 29\n29 - 3 = 26"
  row = Consistency("last-number").check(
    question, ["6 * 4 = 24\n24 - 5 = 19\n19 - 3 = 16", *[right] * 3]
  )
  assert [(x["response"], x["step"]) for x in row["suspect_steps"] if x["first"]] == [(0, 1)]


def test_faults_never_outvote_a_majority_and_fractions_are_no_fault():
  sloppy, tidy = "2 + 2 = 5\n#### 0.5", "3 + 6 = 9\n#### 9"
  assert Consistency("####").check("Use 3 and 6.", [tidy, sloppy, sloppy])["answer"] == "0.5"
  texts = ["3 / 6 = 0.5\n#### 0.5", "3 - 6 = -3\n#### -3", tidy]
  assert len(Consistency("####").analyse("Use 3 and 6.", texts).leaders) == 3


def test_algebra_that_rests_on_a_condition_is_not_refuted():
  assert faults("Given $z^2 = z + 1$, find $z^3 - 2z$.", "$z^3 = z^2 + z = 2z + 1$") == []
  cases = "$(x-2)(x-3) = 0$, so $x - 2 = 0$ or $x - 3 = 0$."
  assert faults("Solve $x^2 - 5x + 6 = 0$.", cases) == []


def test_a_tie_goes_to_the_solution_that_uses_the_givens():
  assert Consistency("####").check(DUCKS, [MARKED[2], MARKED[3]])["answer"] == "18"
  assert Consistency("####", "majority").check(DUCKS, [MARKED[2], MARKED[3]])["answer"] == "26"


def test_cited_premises_make_the_graph():
  text = "#1. Given 1/1/2000.\n#2. (by #1) Step 1: It is 01/02/2000.\n#3. (by #1 #2) So: 1/3/2000"
  found = Consistency("So:").analyse("?", [text, text.replace("1/3", "01/03")])
  assert [(x.statement, x.parents) for x in found.readings[1].steps] == [
    ("1/2/2000", ()),
    ("1/3/2000", (0,)),
  ]
  assert len(found.votes) == 1


def test_rewrites_are_checked():
  aligned = (
    r"\begin{align*} (x+1)^2 - 1 &= x^2 + 2x + 1 - 1 \\ &= x^2 + x \\ &= x(x+1) \end{align*}"
  )
  assert faults("Simplify $(x+1)^2 - 1$.", aligned) == [("= x^2 + x", "false_rewrite")]
  plain = "Factor it: (x - 2)(x - 3) = 0\nSo x = 2 or x = {}."
  assert faults("Solve x^2 - 5x + 6 = 0.", plain.format(3)) == []
  assert faults("Solve x^2 - 5x + 6 = 0.", plain.format(4)) == [("x = 4", "false_rewrite")]
  texts = [rf"$(x+1)^2 = \boxed{{{x}}}$" for x in ("x^2+2", "x^2+2x+1", "1+x(x+2)")]
  row = Consistency().check("Expand $(x+1)^2$.", texts)
  assert row["best_response"] == 1 and 0.5 < row["similarity"] < 1


def test_a_proof_is_shown_to_the_users_checker_step_by_step():
  def checker(question, earlier, step):
    return "clearly" not in step if earlier else None

  proof = "Let $n = 2k$, clearly. Then $n$ is clearly prime. So $n$ is odd."
  assert faults("Prove it.", proof, checker=checker) == [("Then $n$ is clearly prime.", "rejected")]


@pytest.mark.parametrize("kind", planted.WRITERS)
def test_a_planted_error_is_found(kind):
  for case in range(3):
    named, bad = planted.first_suspect_line(planted.WRITERS[kind], case, errs=True)
    assert named == bad is not None


HOSTILE = [
  "",
  "\x00\ud800",
  "1+1=2\n" * 5000,
  "(" * 90_000 + "=1",
  "1 " * 40_000,
  "9" * 90_000 + "*2=1",
]
HOSTILE += ["$" * 90_000, "\\[" * 40_000, "#1. (by #1) 1\n" * 5000, "a=" * 40_000, "x" * 10**7]
HOSTILE += ["1 " * 190 + "=" + " 2" * 190]


@pytest.mark.parametrize("domain", [None, "numerical", "premises", "symbolic", "proof"])
def test_an_unreadable_solution_lowers_confidence_and_breaks_nothing(domain):
  good = "#2. (by #1) So $2 + 3 = 5$.\n\\boxed{5}"
  judge = Consistency(domain=domain)
  sure = judge.check("?", [good] * 3)["confidence"]
  for text in HOSTILE:
    assert 0 < judge.check("?", [good, good, text])["confidence"] < sure
  assert judge.check("?", [])["answer"] is judge.check("?", [""])["answer"] is None


def test_the_beta_rule():
  pairs = [(3, 0), (4, 0), (5, 1), (6, 1), (7, 2), (8, 2)]
  expected = [0.9375, 0.96875, 0.9375, 0.96484, 0.94531, 0.96729]
  assert [live.chance_of_leading(*x) for x in pairs] == pytest.approx(expected, abs=1e-5)
  assert [live.beta("a" * a + "b" * b, 40) for a, b in pairs] == [False, True] * 3


def test_the_other_stopping_rules():
  assert [live.lead(x, 6) for x in ("aa", "aaa", "aaba", "aabca", "abcda")] == [0, 1, 0, 1, 0]
  assert not live.lead([None] * 3, 9) and not live.window([None] * 5, 9)
  assert [live.window(list(x), 40) for x in ("aaaaa", "baaaaa", "bbbbcaaaaa")] == [1, 0, 1]


def test_as_a_reward_it_ignores_the_gold_answer():
  rewards = score_group(
    Consistency("####"), Example(DUCKS, "26"), list(map(Response, MARKED))
  ).total
  assert rewards[2] == 0 and rewards[[0, 1, 3]].min() > 0.5


@shared.needed
def test_majority_votes_on_the_stored_solutions():
  questions = stored.dates(shared.DATA / "solutions")
  credits = [stored.credit(q.analysed("majority"), q.right) for q in questions]
  assert sum(credits) / len(credits) == pytest.approx(0.7249, abs=1e-4)


@shared.needed
def test_first_mistakes_of_big_bench_mistake_and_process_bench():
  traces = first_errors.big_bench_mistake(shared.DATA / "solutions")
  assert sum(x.prediction() == x.label >= 0 for x in traces) >= 72  # Of 80.
  # The annotators missed a false equality in each of these three.
  assert [n for n, x in enumerate(traces) if x.label < 0 <= x.first_refuted()] == [1, 24, 34]
  cases = first_errors.process_bench(shared.DATA / "solutions", with_peers=False)
  assert not any(x.label < 0 <= x.first_refuted() for x in cases)
  assert first_errors.scores([x.label for x in cases], [x.prediction() for x in cases])["f1"] > 40


@pytest.mark.parametrize("wrong", ["17 * 23 = 381.", "17 * 23 = 380. So 380 + 1 = 381."])
def test_an_answer_that_rests_on_a_refuted_step_loses(wrong):
  texts = [rf"{wrong} \boxed{{381}}"] * 2 + [r"17 * 23 = 391. \boxed{391}"]
  assert Consistency().check("17 rows of 23?", texts)["answer"] == "391"
  assert Consistency().check("17 rows of 23?", texts[:2])["answer"] == "381"


def test_arithmetic_beside_a_tag_is_checked():
  for text in ("<think>48 * 12 = 566. Hm.</think>", "<think>So 48 * 12 = 566</think>"):
    assert "false_arithmetic" in str(faults("What is 48 * 12?", text))
