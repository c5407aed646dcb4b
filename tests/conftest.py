"""Keeps every test quiet, single-threaded and in its own directory, and marks those that need paddle."""

import gc
import logging
import os
import re
from importlib.util import find_spec
from unittest import mock

import pytest
from rank_cases import RankModule, host, rank  # noqa: F401

from epochend.callbacks.config import registry as config_names
from epochend.core import schedules
from epochend.core.schedules.builder import BUILDERS

HAS_PADDLE = find_spec("paddle") is not None
NO_PADDLE = pytest.mark.skip(reason="needs paddle, and so Python 3.13")

os.environ.setdefault("OMP_NUM_THREADS", "1")
for name in ("lightning", "pytorch_lightning"):
    logging.getLogger(name).addFilter(lambda record: record.levelno > logging.INFO)


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture
def own_registry():
    """Discards the names that a test registers."""
    schedules.names()  # loads them all
    fresh = {"callback": {}, "rule": {}}
    with mock.patch.dict(BUILDERS), mock.patch.dict(config_names._REGISTERED, fresh):
        yield


def pytest_pycollect_makemodule(module_path, parent):
    """Skips a file that imports paddle if it is not installed, and sends `cases_*.py` to the ranks."""
    if not HAS_PADDLE and "\nimport paddle\n" in module_path.read_text(encoding="utf-8"):
        return _NeedsPaddle.from_parent(parent, path=module_path)
    if module_path.name.startswith("cases_"):
        return RankModule.from_parent(parent, path=module_path)


class _NeedsPaddle(pytest.Module):
    def collect(self):
        pytest.skip(NO_PADDLE.kwargs["reason"])


def pytest_collection_finish():
    """Exempts the frameworks' objects from garbage collection, whose passes would dominate short tests."""
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the tests in those files, and those with paddle or hapi in their name or parameters."""
    for item in items:
        if hasattr(item.module, "paddle") or re.search("paddle|hapi", item.nodeid):
            item.add_marker("paddle")
        if item.get_closest_marker("paddle") and not HAS_PADDLE:
            item.add_marker(NO_PADDLE)
