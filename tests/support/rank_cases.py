"""A pytest plugin that runs each test of a `cases_*.py` file in all ranks, and reports it on its own.

Starting the processes is the main cost, so all selected cases of one framework share a launch. Cases with
paddle or hapi in their id use paddle's process group. A file may set `WORLD_SIZE`; the default is 2.
"""

import json
import os
import re
from functools import partial
from pathlib import Path

import pytest
from filelock import FileLock
from launch import launch

MAX_LAUNCH_COUNT = 4
"""A failed case leaves the ranks out of step, so the cases after it need a new launch."""


@pytest.fixture
def rank():
    return int(os.environ["RANK"])


@pytest.fixture(params=["torch", "lightning", "transformers", "paddle", "hapi"])
def host(request, monkeypatch):
    """Each host of `hosts.run`, set up for two ranks."""
    if request.param == "lightning":
        import host_lightning

        ddp = {"strategy": "ddp", "devices": 2, "use_distributed_sampler": False}
        monkeypatch.setattr(host_lightning, "trainer", partial(host_lightning.trainer, **ddp))
    if request.param == "hapi":  # it concatenates the ranks' outputs along their first axis
        import host_paddle

        forward = host_paddle.Net.forward
        prepare = host_paddle.paddle.Model.prepare
        monkeypatch.setattr(host_paddle.Net, "forward", lambda net, batch: forward(net, batch).reshape([1]))
        monkeypatch.setattr(
            host_paddle.paddle.Model,
            "prepare",
            lambda model, optimizer, loss: prepare(model, optimizer, lambda x: x[0]),
        )
    return request.param


# In the parent process


class RankModule(pytest.Module):
    def collect(self):
        size = getattr(self.obj, "WORLD_SIZE", 2)
        return [RankCase.from_parent(self, name=item.name, size=size) for item in super().collect()]


class RankCase(pytest.Item):
    def __init__(self, *, size, **arguments):
        super().__init__(**arguments)
        self.module = self.parent.obj
        self.size = size

    def runtest(self):
        run_case(self.session, self.nodeid, self.size)

    def reportinfo(self):
        return self.path, 0, self.name


def run_case(session, node_id, size=2):
    """Fail unless the case passes on all ranks. Returns its working directory. A case runs only once."""
    engine = get_engine(node_id)
    root = session.config._tmp_path_factory.getbasetemp()
    directory = (root.parent if hasattr(session.config, "workerinput") else root) / f"ranks-{engine}-{size}"
    directory.mkdir(exist_ok=True)
    selected = [
        item.nodeid
        for item in session.items
        if isinstance(item, RankCase) and (get_engine(item.nodeid), item.size) == (engine, size)
    ]
    with FileLock(directory / "lock"):
        results_path = directory / "results.json"
        results = json.loads(results_path.read_text()) if results_path.exists() else {}
        while node_id not in results:
            if sum(map(bool, results.values())) >= MAX_LAUNCH_COUNT:
                pytest.fail(f"Not run: {MAX_LAUNCH_COUNT} earlier cases failed.", pytrace=False)
            pending = [each for each in dict.fromkeys([*selected, node_id]) if each not in results]
            results |= launch_cases(session.config.rootpath, directory, pending, engine, size)
            results_path.write_text(json.dumps(results))
    if results[node_id]:
        pytest.fail(results[node_id], pytrace=False)
    return directory / get_directory_name(node_id)


def launch_cases(root, directory, node_ids, engine, size):
    """Return "" for each case that passed, and the ranks' output for the first that did not."""
    logs = [directory / f"passed-{rank}" for rank in range(size)]
    for log in logs:
        log.write_text("")
    try:
        outcomes = launch(run_rank, str(root), node_ids, engine=engine, size=size, cwd=directory, timeout=900)
        report = "\n".join(f"--- rank {rank}\n{each.output[-6000:]}" for rank, each in enumerate(outcomes))
    except TimeoutError as error:
        report = str(error)
    passed = set(node_ids).intersection(*(log.read_text().splitlines() for log in logs))
    failed = [node_id for node_id in node_ids if node_id not in passed]
    return dict.fromkeys(passed, "") | dict.fromkeys(failed[:1], report)


def get_engine(node_id):
    return "paddle" if re.search("paddle|hapi", node_id) else "torch"


def get_directory_name(node_id):
    return re.sub(r"\W+", "-", node_id.rpartition("/")[2]).strip("-")


# In each rank


class RankPlugin:
    def __init__(self, log_path, node_ids):
        self.log_path = log_path
        self.node_ids = node_ids

    def pytest_collection_modifyitems(self, items):
        by_id = {item.nodeid: item for item in items}
        items[:] = [by_id[node_id] for node_id in self.node_ids]

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and report.passed:
            with self.log_path.open("a") as log:
                log.write(f"{report.nodeid}\n")

    @pytest.fixture(autouse=True)
    def enter_shared_directory(self, request, monkeypatch):
        directory = self.log_path.parent / get_directory_name(request.node.nodeid)
        directory.mkdir(exist_ok=True)
        monkeypatch.chdir(directory)
        monkeypatch.setenv("WORLD_SIZE", os.environ["WORLD_SIZE"])  # Lightning's teardown deletes it


def run_rank(rank, root, node_ids):
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    options = ["-xq", "--tb=short", "--noconftest", "--disable-warnings", "--rootdir", root]
    files = dict.fromkeys(str(Path(root, node_id.partition("::")[0])) for node_id in node_ids)
    plugin = RankPlugin(Path(f"passed-{rank}").absolute(), node_ids)
    pytest.main([*options, "-p", "no:cacheprovider", "-p", "rank_cases", *files], [plugin])
