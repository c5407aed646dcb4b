"""Checkpoints at fsspec URLs: S3 through moto on loopback, and fsspec's in-memory file system."""

import logging
import os
import socket
import threading
import traceback
from contextlib import suppress
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from hosts import by_epoch, every_host, rates, run
from operating import get_saved_step, get_step, inject_actions

from epochend.callbacks import Checkpoint, History, Steering, to_config
from epochend.callbacks.checkpointing.state_reader import find_best_checkpoint, read_states


class FaultInjector:
    """WSGI middleware. `get_status(method, path)` returns an HTTP status with which to fail, or None."""

    def __init__(self, application):
        self.application = application
        self.get_status = lambda method, path: None

    def __call__(self, environ, start_response):
        status = self.get_status(environ["REQUEST_METHOD"], environ["PATH_INFO"])
        if status is None:
            return self.application(environ, start_response)
        environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        start_response(status, [("Content-Type", "application/xml")])
        code = "AccessDenied" if status.startswith("403") else "InternalError"
        return [f"<Error><Code>{code}</Code><Message>injected</Message></Error>".encode()]


@pytest.fixture(scope="module")
def s3_server():
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, FaultInjector(create_backend_app("s3")), threaded=True)
    thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05})
    thread.start()
    yield server
    server.shutdown()
    thread.join()


def configure_s3(monkeypatch, port, attempt_count=2):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    options = {"endpoint_url": f"http://127.0.0.1:{port}", "key": "dummy", "secret": "dummy"}
    options["config_kwargs"] = {"retries": {"total_max_attempts": attempt_count}, "proxies": {}}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)


@pytest.fixture
def s3_url(s3_server, monkeypatch):
    configure_s3(monkeypatch, s3_server.server_port)
    bucket = f"bucket-{os.urandom(4).hex()}"
    fsspec.filesystem("s3").mkdir(bucket)
    return f"s3://{bucket}/run"


@pytest.fixture
def memory_url():
    root = f"memory://{os.urandom(4).hex()}"
    yield f"{root}/run"
    with suppress(FileNotFoundError):
        fsspec.filesystem("memory").rm(root, recursive=True)


def list_names(url):
    file_system, path = fsspec.url_to_fs(url)
    file_system.invalidate_cache()
    return sorted(Path(key).name for key in file_system.ls(path, detail=False) if "step-" in key)


def run_resumable(host, url, **job):
    callbacks = [Checkpoint(url, keep=1, monitor="val_loss")]
    job = {"batches": 2, "val": by_epoch([3, 1, 2], 2), **job}
    return run(host, callbacks, resume=Checkpoint.latest(url), **job)


@every_host
def test_run_resumes_from_s3_and_prunes_there(host, s3_url):
    assert (Checkpoint.latest(s3_url), Checkpoint.best(s3_url)) == (None, None)
    run_resumable(host, s3_url, kill_at=5)
    job = run_resumable(host, s3_url)
    assert (job.moves, job.weight) == (rates([0.1] * 4), pytest.approx(-0.8))
    best, latest = list_names(s3_url)
    assert (Checkpoint.best(s3_url), Checkpoint.latest(s3_url)) == (f"{s3_url}/{best}", f"{s3_url}/{latest}")
    assert (get_step(best), find_best_checkpoint(s3_url).step) == (4, 4)
    assert [state["position"]["step"] for state in read_states(s3_url).values()] == [8]
    assert not any(Path().iterdir())


def test_failed_upload_ends_the_run_and_leaves_the_previous_checkpoint(s3_server, s3_url, monkeypatch):
    def fail_upload(method, path):
        return "403 Forbidden" if method == "PUT" and "00000006" in path and path.endswith(".npz") else None

    with monkeypatch.context() as patch:
        patch.setattr(s3_server.app, "get_status", fail_upload)
        with pytest.raises(OSError, match=r"step 6 could not be written to s3://.*are intact"):
            run_resumable("numpy", s3_url)
    assert get_saved_step(s3_url) == 4
    assert run_resumable("numpy", s3_url).moves == rates([0.1] * 4)
    assert [get_step(name) for name in list_names(s3_url)] == [4, 8]


def test_transient_error_is_retried(s3_server, s3_url, monkeypatch):
    statuses = ["500 Internal Server Error"]

    def fail_once(method, path):
        return statuses.pop() if statuses and method == "PUT" and path.endswith(".npz") else None

    monkeypatch.setattr(s3_server.app, "get_status", fail_once)
    run_resumable("numpy", s3_url, epochs=1)
    assert (statuses, get_saved_step(s3_url)) == ([], 2)


@pytest.mark.parametrize("fault", ["read-only", "missing bucket", "unreachable"])
def test_unusable_store_fails_before_the_first_update(fault, s3_server, s3_url, monkeypatch):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        if fault == "read-only":
            monkeypatch.setattr(
                s3_server.app, "get_status", lambda method, _: {"PUT": "403 Forbidden"}.get(method)
            )
        elif fault == "unreachable":
            configure_s3(monkeypatch, closed_port.getsockname()[1], attempt_count=1)
            monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
        url = "s3://missing-bucket/run" if fault == "missing bucket" else s3_url
        with pytest.raises(OSError, match=url):
            run("numpy", [Checkpoint(url)], kill_at=0)


@pytest.mark.parametrize("failure_index", range(24))
def test_store_that_fails_at_any_call_never_shows_a_partial_checkpoint(
    failure_index, memory_url, monkeypatch, caplog
):
    """This store publishes half of an upload, and then rejects every change, as after a kill."""
    calls = []

    def fail_from_index(method):
        def call(file_system, *args, **kwargs):
            calls.append(None)
            if len(calls) <= failure_index:
                return method(file_system, *args, **kwargs)
            if method.__name__ == "put_file":
                os.truncate(args[0], os.path.getsize(args[0]) // 2)
                method(file_system, *args, **kwargs)
            raise ConnectionError("injected")

        return call

    with monkeypatch.context() as patch:
        for name in ("put_file", "pipe_file", "rm_file"):
            patch.setattr(MemoryFileSystem, name, fail_from_index(getattr(MemoryFileSystem, name)))
        with pytest.raises(OSError, match="injected"):
            run_resumable("numpy", memory_url, epochs=6)
    assert run_resumable("numpy", memory_url, epochs=6).weight == pytest.approx(-1.2)
    assert get_saved_step(memory_url) == 12
    assert "damaged" not in caplog.text
    assert not [name for name in list_names(memory_url) if name.endswith(".incomplete")]


def test_run_that_another_has_displaced_saves_nothing_more(memory_url):
    loss = inject_actions({3: lambda: run_resumable("numpy", memory_url)})
    with pytest.raises(FileExistsError, match="Another run began to use"):
        run_resumable("numpy", memory_url, loss=loss)
    assert [get_step(name) for name in list_names(memory_url)] == [4, 8]


def test_directory_copied_from_a_local_disk_resumes(memory_url):
    run_resumable("numpy", "local", epochs=2)
    fsspec.filesystem("memory").put("local/", memory_url, recursive=True)
    assert run_resumable("numpy", memory_url).moves == rates([0.1] * 4)


def test_credentials_reach_no_log_error_history_or_checkpoint(memory_url, caplog):
    secret = os.urandom(8).hex()
    url = memory_url.replace("//", f"//user:{secret}@")
    checkpoint = Checkpoint(url, "2 steps")
    callbacks = [checkpoint, History("history.jsonl"), Steering("run", "1 step")]
    run("numpy", callbacks, loss=inject_actions({2: ["--checkpoint"]}), epochs=2)
    file_system, root = fsspec.url_to_fs(url)
    file_system.pipe_file(Checkpoint.latest(url), b"damaged")
    run("numpy", callbacks, resume=Checkpoint.latest(url), epochs=3)
    texts = [repr(checkpoint), str(to_config(checkpoint)), str(read_states(url))]
    for options in ({}, {"resume": f"{url}/missing.npz"}):
        with pytest.raises(OSError) as failure:
            run("numpy", [Checkpoint(url)], **options)
        texts += traceback.format_exception(failure.value)
    texts += [caplog.text, *(path.read_text() for path in Path().rglob("*.json*"))]
    texts += [str(data) for data in file_system.cat(root, recursive=True, on_error="omit").values()]
    file_system.rm(root, recursive=True)
    assert "is damaged" in caplog.text
    assert [text for text in texts if secret in text] == []
