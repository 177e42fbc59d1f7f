"""Every test that takes `storage` runs on SQLite and on PostgreSQL, with either engine."""

import importlib.util
import os
import uuid
from pathlib import Path

import pytest
from support import require
from workflow_support import Postgres, postgres_programs

from skate import workflow
from skate.engine import ray


@pytest.fixture(scope="session", autouse=True)
def _environment_of_programs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SKATE_WORKFLOW_STORAGE", str(tmp_path_factory.mktemp("default")))
        for folder in Path(__file__).parents[:2]:
            patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def postgres():
    require(postgres_programs() and importlib.util.find_spec("psycopg"), "PostgreSQL and psycopg")
    server = Postgres()
    yield server
    server.close()


@pytest.fixture(scope="module")
def engine():
    ray.init(address="local", num_cpus=4, include_dashboard=False)
    yield
    ray.shutdown()


@pytest.fixture(scope="module", params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def new_storage(request, tmp_path_factory):
    """A function that returns the URL of an empty storage."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres").new_database
    return lambda: str(tmp_path_factory.mktemp("storage"))


@pytest.fixture(scope="module")
def _shared_storage(new_storage):
    return new_storage()


@pytest.fixture
def storage(engine, _shared_storage):
    """A storage that the tests of one file share, made the job's."""
    workflow.init(_shared_storage, max_running_workflows=-1, max_pending_workflows=-1)
    return _shared_storage


@pytest.fixture
def empty_storage(engine, new_storage):
    workflow.init(url := new_storage(), max_running_workflows=-1, max_pending_workflows=-1)
    return url


@pytest.fixture
def name():
    """An id that nothing has."""
    return uuid.uuid4().hex
