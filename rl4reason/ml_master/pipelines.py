"""A grammar of scikit-learn pipelines for a table."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from rl4reason.ml_master.metrics import Metric
from rl4reason.ml_master.proposer import Choices

_TREES: dict[str, Sequence[Any]] = {
  "min_samples_leaf": (1, 3, 10),
  "max_features": ("sqrt", 0.5, 1.0),
}
_SCALED = {"scaler": ("StandardScaler", "QuantileTransformer", "MinMaxScaler")}
# Each family's classifier, its regressor, and what may be chosen.
_FAMILIES: dict[str, tuple[str, str, dict[str, Sequence[Any]]]] = {
  "linear": (
    "linear_model.LogisticRegression(C={strength}, max_iter=500)",
    "linear_model.Ridge(alpha=1 / {strength})",
    {"strength": (1.0, 0.01, 0.1, 10.0, 100.0), "splines": (False, True), **_SCALED},
  ),
  "forest": (
    "ensemble.{trees}Classifier(random_state=0, {settings})",
    "ensemble.{trees}Regressor(random_state=0, {settings})",
    {"trees": ("RandomForest", "ExtraTrees"), **_TREES},
  ),
  "boosting": (
    "ensemble.HistGradientBoostingClassifier(random_state=0, {settings})",
    "ensemble.HistGradientBoostingRegressor(random_state=0, {settings})",
    {
      "learning_rate": (0.1, 0.04, 0.25),
      "max_depth": (None, 2, 4),
      "min_samples_leaf": (20, 5, 50),
    },
  ),
  "neighbours": (
    "neighbors.KNeighborsClassifier({settings})",
    "neighbors.KNeighborsRegressor({settings})",
    {"n_neighbors": (5, 2, 12, 30), "weights": ("uniform", "distance"), **_SCALED},
  ),
  "kernel": (
    "calibration.CalibratedClassifierCV(svm.SVC(C={strength}), cv=3, ensemble=False)",
    "compose.TransformedTargetRegressor(svm.SVR(C={strength}), "
    "transformer=preprocessing.StandardScaler())",
    {"strength": (1.0, 0.3, 3.0, 10.0, 30.0), **_SCALED},
  ),
}
_NO_ARGUMENTS = ("family", "trees", "scaler")

_SCRIPT = """\
import pandas as pd
from sklearn import compose, impute, pipeline, preprocessing, {module}

TARGETS = {targets!r}
texts = dict.fromkeys([{key!r}, *{labels}], str)
train, test = (pd.read_csv(f"input/{{name}}.csv", dtype=texts) for name in ("train", "test"))
features = [name for name in test if name in train and name not in [{key!r}, *TARGETS]]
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

submission = test[[{key!r}]].copy()
for target in TARGETS:
    known = train.dropna(subset=[target])
    model.fit(known[features], known[target])
    submission[target] = {prediction}
submission.to_csv("submission/submission.csv", index=False)
"""


@dataclasses.dataclass(frozen=True)
class Pipelines:
  key: str  # The column of ids.
  targets: tuple[str, ...]
  metric: Metric

  families = tuple(_FAMILIES)

  def options(self, family: str) -> Mapping[str, Sequence[Any]]:
    return _FAMILIES[family][2]

  def script(self, choices: Choices) -> str:
    wants = self.metric.wants
    settings = ", ".join(f"{key}={x!r}" for key, x in choices.items() if key not in _NO_ARGUMENTS)
    classifier, regressor, _ = _FAMILIES[choices["family"]]
    model = (regressor if wants == "number" else classifier).format(settings=settings, **choices)
    steps = [choices.get("scaler"), choices.get("splines") and "SplineTransformer"]
    prediction = {
      "label": "model.predict(test[features])",
      "number": "model.predict(test[features]).clip(known[target].min(), None)",
      # Never quite certain, since one sure mistake would outweigh all else in a log loss.
      "chance": "(model.predict_proba(test[features])[:, -1] * len(known) + 1) / (len(known) + 2)",
    }
    return _SCRIPT.format(
      module=", ".join(
        x
        for x in ("calibration", "ensemble", "linear_model", "neighbors", "svm")
        if f"{x}." in model
      ),
      key=self.key,
      targets=list(self.targets),
      labels="[]" if wants == "number" else "TARGETS",
      steps="".join(f", preprocessing.{name}()" for name in steps if name),
      model=model,
      prediction=prediction[wants],
    )
