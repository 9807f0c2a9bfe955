import os

import pytest

from tests import fake_gcs

collect_ignore_glob = [] if "RL4REASON_TEST_ISOLATED" in os.environ else ["*"]


@pytest.fixture(scope="session")
def bucket():
  """The objects of gs://bucket. The clients read their settings once, so there is one server."""
  assert "RL4REASON_TEST_ISOLATED" in os.environ, "Run tests/test_isolated.py instead."
  import fsspec.config

  with fake_gcs.serving() as (objects, variables):
    os.environ.update(variables)
    fsspec.config.set_conf_env(fsspec.config.conf)
    yield objects
