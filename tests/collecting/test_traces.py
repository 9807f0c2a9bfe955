import pytest

from tests import guided


def longest_hint(solution, *args, **options):
  return guided.text(guided.trace(solution, *args, **options).hint(10**6))


@pytest.mark.parametrize(
  ("solution", "answer", "question", "hint"),
  [
    ("6 eggs.\n6 * 7 = <<6*7=42>>42\n#### 42", "42", "Q", "6 eggs.\n6 * 7 = <<6*7="),
    ("She has 1,200.00 left.\n#### 1200", "1200", "Q", "She has "),
    ("142 + 4.2 + 420\n#### 42", "42", "Q", "142 + 4.2 + 420\n"),
    ("Take x^2 and a_2.\nSo \\boxed{2}.", "2", "Q", "Take x^2 and a_2.\nSo "),
    ("Use 2 cups. 4 / 2 = 2. Done.\n#### 2", "2", "2 cups?", "Use 2 cups. 4 / 2 = "),
    ("It is \\frac {1}{2}. So \\boxed{\\frac{1}{2}}", "\\frac{1}{2}", "Q", "It is "),
    ("#### Step one\nAdd.\n#### 42", "42", "Q", "#### Step one\nAdd.\n"),
    ("<think>Hm.</think><answer>6*7</answer>", "42", "Q", "<think>Hm.</think>"),
    ("A ball rolls. The answer is (A). Yes.", "A", "A) x", "A ball rolls. The answer is ("),
    ("x = 6\nreturn x * 7", "42", "Q", "x = 6\n"),
    ("0 1 1 0", "any", "Q", "0 1 1 "),
    ("42", "42", "Q", ""),
  ],
)
def test_a_hint_stops_short_of_the_answer(solution, answer, question, hint):
  assert longest_hint(solution, answer, question) == hint


def test_a_hint_leaves_room_in_the_context():
  assert len(guided.trace(guided.lines(100), room=50).hint(1000)) == 50 - 5 - 32


@pytest.mark.parametrize(
  ("prompt", "solution", "response"),
  [
    ({"prefill": "<think>\n"}, "<think>\nHm.", "Hm."),
    ({"prefill": "<think>\n"}, "Hm.", "Hm."),
    ({"template": "def f():\n  # {question}\n  ####\n"}, "def f():\n  # Q?\n  ####\n  x", "  x"),
    ({"template": "{question}\ndef f():\n"}, "def f():\n  return 1", "  return 1"),
    ({"template": "raw"}, "Q?\nHm.", "Q?\nHm."),
  ],
)
def test_what_the_prompt_ends_with_is_not_repeated(prompt, solution, response):
  assert guided.text(guided.trace(solution, **prompt).tokens) == response + "</s>"


@pytest.mark.parametrize("prompt", [{"prefill": "<think>\n"}, {"template": "{question}<think>"}])
def test_a_plain_trace_closes_the_thought_that_the_prompt_opened(prompt):
  assert guided.text(guided.trace("It is 42.", **prompt).tokens) == "</think>\n\nIt is 42.</s>"
  assert guided.text(guided.trace("Hm.</think>42", **prompt).tokens) == "Hm.</think>42</s>"
