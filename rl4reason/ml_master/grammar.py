"""A coder without a model, which draws scripts from a grammar of scikit-learn pipelines."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from random import Random
from typing import Any, NamedTuple, Protocol

from rl4reason.ml_master.coder import CoderContext, Proposal
from rl4reason.ml_master.metrics import Metric

Choices = dict[str, Any]

Options = dict[str, Sequence[Any]]


class Grammar(Protocol):
  """A space of scripts: families of models, each with options."""

  @property
  def families(self) -> Sequence[str]: ...

  def options(self, family: str) -> Mapping[str, Sequence[Any]]:
    """Returns what may be chosen in a family. The first value of each is its default."""
    ...

  def script(self, choices: Choices) -> str: ...


class Proposer:
  """Drafts each family in turn, and improves a script by changing one option.

  A plan ends in its choices as JSON, so that they can be read back from the journal.
  """

  def __init__(self, grammar: Grammar) -> None:
    self._grammar = grammar

  def __call__(self, brief: CoderContext, seed: int) -> Proposal:
    parent, tried = _choices_in(brief.parent.plan), [_choices_in(x.plan) for x in brief.siblings]
    rng = Random(seed)
    if brief.better:  # It undoes the changes that did not help.
      parent = _choices_in(brief.better.plan) or parent
    # A journal may hold choices from a grammar with other options.
    parent = parent and {k: parent.get(k, x) for k, x in self.plain(parent["family"]).items()}
    plain = [self.plain(family) for family in self._grammar.families]
    if not parent:
      candidates = plain[brief.place :][:1] or [self.random(rng)]
    elif brief.action == "debug" and brief.parent.code != self._grammar.script(parent):
      candidates = [parent]  # The fault is not in the choices.
    elif brief.action == "debug":
      candidates = [x for x in plain if x != parent]
    else:
      options = self._grammar.options(parent["family"]).items()
      candidates = [
        parent | {key: x} for key, values in options for x in values if x != parent[key]
      ]
    choices = rng.choice([x for x in candidates if x not in tried] or candidates or [parent])
    changed = [f"{key} to {x}" for key, x in choices.items() if parent and parent.get(key) != x]
    what = (
      f"Change {changed[0]}" if changed else "Repair it" if parent else f"Try {choices['family']}"
    )
    return Proposal(f"{what}. {json.dumps(choices)}", self._grammar.script(choices))

  def random(self, rng: Random) -> Choices:
    """Returns a random family, with a random value for each of its options."""
    options = self._grammar.options(family := rng.choice(self._grammar.families))
    return {"family": family} | {key: rng.choice(values) for key, values in options.items()}

  def plain(self, family: str) -> Choices:
    """Returns a family's default choices."""
    return {"family": family} | {key: x[0] for key, x in self._grammar.options(family).items()}


def _choices_in(plan: str) -> Choices:
  found = re.search(r'\{"family": .*\}$', plan)
  return json.loads(found[0]) if found else {}


class _Family(NamedTuple):
  classifier: str
  regressor: str
  options: Options  # The first value of each is its default.


_SCALERS = ("StandardScaler", "QuantileTransformer", "PowerTransformer", "MinMaxScaler")
# The step that follows the scaler, for the numeric columns.
_FEATURES = {
  "plain": "",
  "whitened": "decomposition.PCA(0.9999, whiten=True)",
  "products": "preprocessing.PolynomialFeatures(2 if len(numbers) <= 30 else 1)",
  "splines": "preprocessing.SplineTransformer(n_knots=4)",
  "with_components": 'pipeline.make_union("passthrough", decomposition.PCA(0.9999, whiten=True))',
  "with_clusters": 'pipeline.make_union("passthrough", cluster.KMeans(12, random_state=0))',
}
_FOR_TREES: Options = {"features": ("plain", "with_components", "with_clusters")}
_FOR_DISTANCES: Options = {"scaler": _SCALERS, "features": ("plain", "whitened", "with_components")}
_SCALED_TARGET = (
  "compose.TransformedTargetRegressor({}, transformer=preprocessing.StandardScaler())"
)
_NETWORK = (
  "(hidden_layer_sizes={width}, alpha={decay}, learning_rate_init=0.01, max_iter=150, "
  "random_state=0)"
)
_TREES = "(random_state=0, min_samples_leaf={min_samples_leaf}, max_features={max_features!r})"
_BOOSTING = (
  "(random_state=0, learning_rate={learning_rate}, max_iter={rounds}, max_depth={max_depth}, "
  "min_samples_leaf={min_samples_leaf}, max_features={max_features}, "
  "l2_regularization={l2}, max_bins=63)"
)
_NEIGHBOURS = "(n_neighbors={n_neighbors}, weights={weights!r})"
# Drafts try the families in this order.
_FAMILIES = {
  "forest": _Family(
    f"ensemble.{{trees}}Classifier{_TREES}",
    f"ensemble.{{trees}}Regressor{_TREES}",
    {
      "trees": ("RandomForest", "ExtraTrees"),
      "min_samples_leaf": (1, 3, 10),
      "max_features": ("sqrt", 0.5, 1.0),
      **_FOR_TREES,
    },
  ),
  "network": _Family(
    f"neural_network.MLPClassifier{_NETWORK}",
    _SCALED_TARGET.format(f"neural_network.MLPRegressor{_NETWORK}"),
    {"width": ([64], [128], [64, 64]), "decay": (0.1, 0.01, 0.3, 1.0), **_FOR_DISTANCES},
  ),
  "boosting": _Family(
    f"ensemble.HistGradientBoostingClassifier{_BOOSTING}",
    f"ensemble.HistGradientBoostingRegressor{_BOOSTING}",
    {
      "learning_rate": (0.1, 0.04, 0.25),
      "rounds": (70, 200),
      "max_depth": (None, 2, 4),
      "min_samples_leaf": (20, 5, 50),
      "max_features": (0.5, 0.25, 1.0),
      "l2": (1.0, 0.0, 10.0),
      **_FOR_TREES,
    },
  ),
  "kernel": _Family(
    "calibration.CalibratedClassifierCV(svm.SVC(C={strength}, gamma={gamma!r}), cv=3, "
    "ensemble=False)",
    _SCALED_TARGET.format("svm.SVR(C={strength}, gamma={gamma!r})"),
    {"strength": (10.0, 1.0, 3.0, 30.0, 100.0), "gamma": ("scale", 0.02, 0.5), **_FOR_DISTANCES},
  ),
  "linear": _Family(
    "linear_model.LogisticRegression(C={strength}, max_iter=300)",
    "linear_model.Ridge(alpha=1 / {strength})",
    {
      "strength": (1.0, 0.01, 0.1, 10.0, 100.0),
      "scaler": _SCALERS,
      "features": ("plain", "products", "splines", "whitened"),
    },
  ),
  "neighbours": _Family(
    f"neighbors.KNeighborsClassifier{_NEIGHBOURS}",
    f"neighbors.KNeighborsRegressor{_NEIGHBOURS}",
    {"n_neighbors": (5, 2, 12, 30), "weights": ("uniform", "distance"), **_FOR_DISTANCES},
  ),
}
# Probabilities are raised to this power and rescaled, which calibrates them like a temperature.
_SHARPNESS: Options = {"sharpness": (1.0, 0.75, 1.4, 2.0)}

_SCRIPT = """\
import pandas as pd
from sklearn import {modules}

TARGETS, KEYS = {targets!r}, {keys!r}
texts = dict.fromkeys([*KEYS, *{labels}], str)
train, test = (
    pd.read_csv(f"input/{{name}}.csv", dtype=texts, keep_default_na=False, na_values=[""])
    for name in ("train", "test")
)
submission = test[KEYS].copy()
features = [name for name in test if name in train and name not in {unused}]
numbers = [name for name in features if pd.api.types.is_numeric_dtype(train[name])]
words = [name for name in features if name not in numbers]
for table in (train, test):
    table[numbers] = table[numbers].apply(pd.to_numeric, errors="coerce")
    table[words] = table[words].fillna("").astype(str)

of_numbers = pipeline.make_pipeline(impute.SimpleImputer(strategy="median"){steps})
of_words = preprocessing.OneHotEncoder(
    handle_unknown="ignore", max_categories=32, sparse_output=False
)
columns = compose.make_column_transformer((of_numbers, numbers), (of_words, words))
model = pipeline.make_pipeline(columns, {model})

for target in TARGETS:
    model.fit(train[features], train[target])
    {prediction}
submission.to_csv("submission/submission.csv", index=False)
"""
# A chance is never quite 0, since one sure mistake would outweigh all else in a log loss.
_CHANCES = """chances = model.predict_proba(test[features]) ** {sharpness}
    chances = chances / chances.sum(1, keepdims=True) + 0.2 / len(train)
    chances /= chances.sum(1, keepdims=True)
    """
_PREDICTIONS = {
  "label": "submission[target] = model.predict(test[features])",
  "number": "submission[target] = model.predict(test[features]).clip(train[target].min(), None)",
  "chance": _CHANCES + "submission[target] = chances[:, -1]",
  "classes": _CHANCES
  + """chances = pd.DataFrame(chances, columns=model.classes_)
    submission = submission.join(chances.reindex(columns={classes!r}, fill_value=1e-6))""",
}


@dataclasses.dataclass(frozen=True)
class Pipelines:
  """The scripts that may be written for one task."""

  keys: tuple[str, ...]  # The columns that say which row a prediction is for.
  targets: tuple[str, ...]
  metric: Metric
  class_column: str | None = None  # With it, the targets are the classes that this column names.

  families = tuple(_FAMILIES)

  def options(self, family: str) -> Mapping[str, Sequence[Any]]:
    """Returns what may be chosen in a family. The first value of each is its default."""
    return _FAMILIES[family].options | (_SHARPNESS if self.metric.name == "log_loss" else {})

  def script(self, choices: Choices) -> str:
    """Returns the script for a value of each option."""
    family, wants = _FAMILIES[choices["family"]], self.metric.wants
    model = (family.regressor if wants == "number" else family.classifier).format(**choices)
    features = _FEATURES[choices["features"]]
    scaler = choices.get("scaler", "StandardScaler" if features else None)
    steps = "".join(f", {x}" for x in (scaler and f"preprocessing.{scaler}()", features) if x)
    prediction = _PREDICTIONS["classes" if self.class_column else wants]
    modules = {"compose", "impute", "pipeline", "preprocessing"}
    return _SCRIPT.format(
      modules=", ".join(sorted(modules | set(re.findall(r"\b([a-z_]+)\.[A-Z]", model + steps)))),
      targets=[self.class_column] if self.class_column else list(self.targets),
      keys=list(self.keys),
      labels="[]" if wants == "number" else "TARGETS",
      # Several columns that name a row are data, such as a date and a comment.
      unused="KEYS + TARGETS" if len(self.keys) == 1 else "TARGETS",
      steps=steps,
      model=model,
      prediction=prediction.format(sharpness=choices.get("sharpness", 1), classes=[*self.targets]),
    )
