"""Runs a function on two real processes, joined over gloo on loopback.

    zero, one = launch("some_module:train", str(tmp_path), engine="torch", timeout=60)

Each rank calls `train(rank, *args)` in the caller's working directory. Arguments and results travel as JSON.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


@dataclass
class Outcome:
    """How one rank ended. `result` is None unless its function returned."""

    result: object
    code: int
    output: str


def launch(target, *args, engine="torch", timeout=120, size=2, cwd=None):
    """Run `target`, a function or "module:function", on each rank, and give their outcomes in rank order.

    The process group of `engine`, "torch" or "paddle", is ready before the call. With None, the function
    or its host makes one from the environment. Ranks that outlast `timeout` seconds raise `TimeoutError`.
    """
    name = target if isinstance(target, str) else f"{target.__module__}:{target.__name__}"
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, __file__, name, json.dumps(args), engine or "", directory]
        ports = free_ports(size + 1)
        ended = run_all(
            [(command, _get_environment(rank, ports, engine)) for rank in range(size)], timeout, cwd
        )
        files = [Path(directory, f"{rank}.json") for rank in range(size)]
        return [
            Outcome(json.loads(file.read_text()) if file.exists() else None, *each)
            for file, each in zip(files, ended, strict=True)
        ]


def results(target, *args, **options):
    """`launch`, for ranks that must all succeed: their results."""
    outcomes = launch(target, *args, **options)
    assert not any(each.code for each in outcomes), _format_report(
        (each.code, each.output) for each in outcomes
    )
    return [each.result for each in outcomes]


def run_all(commands, timeout, cwd=None):
    """Run (command, further environment) pairs side by side, and give each one's exit code and output."""
    base = {**os.environ, **LOOPBACK, "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    base["PYTHONPATH"] = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    deadline, timed_out = time.monotonic() + timeout, False
    with ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile("w+", errors="replace")) for _ in commands]
        options = {"cwd": cwd, "stdin": subprocess.DEVNULL, "start_new_session": True}
        processes = []
        try:
            for (command, variables), log in zip(commands, logs, strict=True):
                processes.append(
                    subprocess.Popen(command, env=base | variables, stdout=log, stderr=log, **options)
                )
            for process in processes:
                process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            timed_out = True
        finally:
            _terminate([process for process in processes if process.poll() is None])
        for log in logs:
            log.seek(0)
        ended = [(process.returncode, log.read()) for process, log in zip(processes, logs, strict=True)]
    if timed_out:
        raise TimeoutError(f"Still running after {timeout} s.\n{_format_report(ended)}")
    return ended


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


def _terminate(processes):
    """SIGABRT has a rank print its stack, and SIGTERM has torchrun end its workers."""
    for process in processes:
        process.send_signal(signal.SIGABRT if __file__ in process.args else signal.SIGTERM)
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _get_environment(rank, ports, engine):
    master, *own = ports
    variables = {"MASTER_PORT": master, "RANK": rank, "LOCAL_RANK": rank, "PYTHONFAULTHANDLER": 1}
    variables |= {"WORLD_SIZE": len(own), "LOCAL_WORLD_SIZE": len(own)}
    if engine == "paddle":
        endpoints = [f"127.0.0.1:{port}" for port in own]
        variables |= {
            "PADDLE_DISTRI_BACKEND": "gloo",
            "PADDLE_TRAINER_ID": rank,
            "PADDLE_TRAINERS_NUM": len(own),
            "PADDLE_CURRENT_ENDPOINT": endpoints[rank],
            "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        }
    return {name: str(value) for name, value in variables.items()}


def _format_report(ended):
    return "\n".join(
        f"--- process {index}, exit code {code}\n{output[-6000:]}"
        for index, (code, output) in enumerate(ended)
    )


def _main(name, args, engine, directory):
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if engine == "torch":
        import torch.distributed

        store_uri = Path(directory, "store").as_uri()
        torch.distributed.init_process_group("gloo", store_uri, rank=rank, world_size=size)
    elif engine == "paddle":
        import paddle.distributed

        paddle.distributed.init_parallel_env()
    module, _, function = name.partition(":")
    result = getattr(import_module(module), function)(rank, *json.loads(args))
    Path(directory, f"{rank}.json").write_text(json.dumps(result))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # the frameworks are slow to unload, and gloo's threads can abort while they do


if __name__ == "__main__":
    _main(*sys.argv[1:])
