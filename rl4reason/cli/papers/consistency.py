"""Prints each question's best answer, a confidence and the suspect steps, one JSON line each.

  rl4reason consistency --responses=runs/eval/responses.jsonl --page=steps.html
  rl4reason consistency --model-path=MODEL --eval-dataset=test.jsonl --k=16 --repairs=1

With a model, it samples until the answer is settled.
Running the same command again resumes it.
"""

import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import rl4reason
from rl4reason.cli.flags import (
  API_KEY_HELP,
  eval_config_from,
  given,
  grading_flags,
  print_rows,
  run_flags,
)
from rl4reason.cli.flags.kinds import Flag, Flags, flags_of
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.settings import Count, Natural

_WITH_RESPONSES = ("responses", "page", "answer-format", "answer-rule", "domain")
_CHECKER = ("checker-model", "checker-url", "checker-api-key-env")
_JUDGE = {
  "answer-rule=rule": "How the answer is chosen: by majority, with ties settled by faults "
  "(checked), by votes weighted by the steps' agreement (structure), or by majority alone.",
  "domain": "The kind of reasoning that the steps hold (default: detected from the responses).",
}

_log = logging.getLogger(__name__)


def flags() -> Flags:
  return {
    "responses": Flag(
      "Analyses stored responses instead of sampling: a file of {question, responses} rows, "
      "or a workdir."
    ),
    "page": Flag("Draws the step graphs of the first questions in this HTML file."),
    **flags_of(rl4reason.Consistency(), _JUDGE),
    "answer-format": grading_flags()["answer-format"],
    "checker-model": Flag(
      "A model that judges each step, to find errors of meaning: a hub name, a folder or a "
      "workdir, or its name on --checker-url."
    ),
    "checker-url": Flag("The OpenAI-compatible server that has the checker model."),
    "checker-api-key-env": Flag(API_KEY_HELP),
    "k": Flag("The maximum number of responses to sample for a question.", Count, 16),
    "stopping": Flag(
      "The rule that decides when enough responses agree to stop sampling.",
      Literal["lead", "beta", "window", "never"],
      "lead",
    ),
    "repairs": Flag(
      "How often to resample the best response from its first suspect step.", Natural, 0
    ),
    **run_flags(),
  }


def run(args: Any) -> None:
  from rl4reason.consistency import page
  from rl4reason.evaluation.stored import read_generations, stored_grading

  if args.page and Path(args.page).suffix.lower() not in (".html", ".htm"):
    raise UserError(f"The page is one HTML file, so it cannot be {args.page}.")
  judge = rl4reason.Consistency(
    rule=args.answer_rule, domain=args.domain, **given(answer_format=args.answer_format)
  )
  judge.checker = checker = _checker(args)
  source, shown = _source(args, judge), list[Any]()
  stored = stored_grading(source).get("reward.answer_format", judge.answer_format)
  judge.answer_format = args.answer_format or stored

  def rows() -> Iterator[dict[str, Any]]:
    has_answer, has_number = False, False
    for number, row in enumerate(read_generations(source, needs_answer=False)):
      found = judge.analyse_responses(row.example.question, row.responses)
      if len(shown) < page.MOST_QUESTIONS:
        shown.append((row.example.question, found))
      has_answer |= any(reading.kind is not None for reading in found.readings)
      has_number |= any(character.isdigit() for x in row.responses for character in x.text)
      name = row.example.extra.get("id", number)
      yield {"id": name, "question": row.example.question} | found.as_json()
    if not shown:
      raise UserError(f"{source} holds no rows.")
    if has_number and not has_answer:
      raise UserError(
        f"No response in {source} has an answer in the format '{judge.answer_format}'. "
        "Give theirs with --answer-format, such as last-number."
      )
    if checker and checker.undecided:
      message = f"The checker gave no verdict on {checker.undecided} of {checker.asked} steps."
      if checker.undecided == checker.asked:
        raise UserError(f"{message} Choose a model that can follow its instructions.")
      _log.warning(message)
    if args.page:
      page.write_page(Path(args.page).expanduser(), shown)

  print_rows(rows())


def _checker(args: Any) -> "rl4reason.ModelChecker | None":
  if args.checker_model:
    return rl4reason.ModelChecker(args.checker_model, args.checker_url, args.checker_api_key_env)
  if args.checker_url:
    raise UserError("--checker-url needs --checker-model, the model's name on that server.")
  return None


def _source(args: Any, judge: "rl4reason.Consistency") -> Any:
  from rl4reason.runtime import settings

  settings.check(judge)
  if args.responses:
    if others := [name for name in args.given if name not in _WITH_RESPONSES + _CHECKER]:
      raise UserError(f"--responses reads stored text, so --{others[0]} has no meaning with it.")
    return args.responses
  if not (args.model_path and args.eval_dataset):
    raise UserError("Give --responses, or --model-path and --eval-dataset.")
  args.answer_field = args.answer_field or ""  # No gold answer is needed.
  return _solve(eval_config_from(args), judge, args)


def _solve(config: "rl4reason.EvalConfig", judge: "rl4reason.Consistency", args: Any) -> Path:
  """Stores the responses, or those that are missing, and returns their workdir."""
  from rl4reason.consistency.live import Solver
  from rl4reason.evaluation import run as evaluation
  from rl4reason.runtime import settings

  settings.check(config)
  problems = evaluation.problems_of(config)
  examples = [problem.example for problem in problems]
  config = dataclasses.replace(config, reward=rl4reason.CorrectAnswer(judge.answer_format))
  if judge.domain == "proof":  # A proof has no final answer to ask for.
    config.prompt = dataclasses.replace(config.prompt, instruction=str(config.prompt.instruction))
  config = evaluation.resolve(config, examples, args.workdir)
  assert isinstance(config.reward, rl4reason.CorrectAnswer)
  judge = dataclasses.replace(judge, answer_format=config.reward.answer_format)
  more = {"kind": "consistency", "judge": settings.describe(judge)}
  more |= {"stop": args.stopping, "repairs": args.repairs}

  def sampled(start: int) -> Iterator[list["rl4reason.Response"]]:
    takes_prefill = not (config.server.url and config.prompt.template == "chat")
    limits = config.k, args.stopping, args.repairs, config.seed
    return Solver(evaluation.generators_of(config), takes_prefill, judge, *limits).solve(
      examples, start
    )

  with evaluation.stored_responses(config, problems, more, sampled, args.workdir) as folder:
    return folder.path
