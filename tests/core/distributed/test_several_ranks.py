"""Starts real ranks on loopback. The `cases_*.py` files hold what they check among themselves."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest
from cases_hosts import SAVING_RATES, create_saving_callbacks
from cases_torch import KINDS
from hosts import cosine, rates, run
from launch import free_ports, launch, run_all
from rank_cases import run_case
from small_net import adamw, by_hand, network, train

from epochend.callbacks import Checkpoint, History

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[2] / "examples" / "char_lm.py"


def get_case_id(module, name):
    return f"tests/core/distributed/{module}.py::{name}"


@pytest.mark.parametrize("host", ["torch", "lightning", "paddle", "hapi"])
def test_run_of_two_ranks_resumes_on_one(host, request, monkeypatch):
    case_id = get_case_id("cases_hosts", f"test_leaves_a_run_for_one_rank[{host}]")
    monkeypatch.chdir(run_case(request.session, case_id))
    job = run(host, create_saving_callbacks(), val=lambda done: 2.5, resume=Checkpoint.latest("saved"))
    assert job.moves == rates(SAVING_RATES[9:])
    assert job.weight == pytest.approx(-sum(SAVING_RATES))
    assert History.load("history.jsonl").lr[:] == rates(SAVING_RATES)


@pytest.mark.parametrize("kind", KINDS)
def test_parallel_model_resumes_on_one_rank(kind, request):
    directory = run_case(request.session, get_case_id("cases_torch", f"test_trains_and_resumes[{kind}]"))
    model = network()
    assert train(model, adamw(model), resume=Checkpoint.latest(directory / "half")) == rates(by_hand()[7:])


def test_error_releases_paddle_rank_from_gradient_reduction():
    first, second = launch("cases_paddle:raise_during_gradient_reduction", engine="paddle")
    assert first.code and second.code and "ZeroDivisionError" in second.output


def test_error_releases_four_ranks_from_gradient_reduction():
    outcomes = launch("cases_many:raise_during_gradient_reduction", size=5)
    assert all(each.code for each in outcomes)
    assert ["ZeroDivisionError" in each.output for each in outcomes] == [False, False, False, True, False]


def test_results_return_from_spawned_and_forked_workers():
    ((code, output),) = run_all([([sys.executable, str(HERE / "spawned_fit.py")], {})], timeout=300)
    assert code == 0, output
    result = json.loads(output.partition("FOUND")[2].splitlines()[0])
    expected = [0.1 * cosine(step, 24) * 0.5 ** max(0, step // 4 - 1) for step in range(16)]
    assert result == {
        "lr": rates(expected[:12]),
        "weight": pytest.approx(-sum(expected[:12])),
        "stop": [12, "EarlyStopping(val_loss)"],
        "losses": [1, 1, 1],
        "notes": 200_000,
        "model": False,
        "all": rates(expected),
        "resumed weight": pytest.approx(-sum(expected)),
    }


def test_language_model_runs_under_torchrun_and_resumes_on_one_rank():
    address = ["--master-addr", "127.0.0.1", "--master-port", str(free_ports(1)[0])]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *address]
    ((code, output),) = run_all([([*torchrun, str(EXAMPLE)], {})], timeout=300)
    assert code == 0, output
    assert output.count("102,400 tokens in 100 steps") == 1
    directory = Path("runs/char_lm")
    two = History.load(shutil.copy(directory / "history.jsonl", "two.jsonl"))
    assert two.metrics["val_loss"][-1] < 0.9 * two.metrics["val_loss"][0]
    Checkpoint.latest(directory).unlink()
    assert runpy.run_path(str(EXAMPLE))["hook"].ctx.resumed
    one = History.load(directory / "history.jsonl")
    assert one.lr == two.lr
    assert one.metrics["val_loss"] == pytest.approx(two.metrics["val_loss"], rel=1e-3)
