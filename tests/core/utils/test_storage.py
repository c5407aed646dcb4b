"""URLs: recognition, redaction, and reading through a local path."""

import traceback
from pathlib import Path

import fsspec
import pytest

from epochend.core.utils.storage import is_url, open_local_path, redact_url, translate_store_errors


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("s3://bucket/run", "s3://bucket/run"),
        ("s3://bucket/run@2/a", "s3://bucket/run@2/a"),
        ("s3://KEY:se/cr+et@bucket/run", "s3://bucket/run"),
        ("sftp://user:p@ss@host:22/run", "sftp://host:22/run"),
        ("https://token@host/run?signature=a:b&x=1", "https://host/run"),
        ("simplecache::ftp://user:secret@host/run", "simplecache::ftp://host/run"),
        ("zip://a::ftp://user:secret@host/b.zip", "zip://a::ftp://host/b.zip"),
        ("runs/a:b@c?d", "runs/a:b@c?d"),
    ],
)
def test_redact_url_removes_only_credentials(location, expected):
    assert redact_url(location) == expected


def test_is_url_accepts_only_text_with_a_protocol():
    assert not any(map(is_url, ["run", "C://run", "a/b://c", Path("s3://bucket"), None]))


def test_store_error_traceback_has_no_credentials():
    secret = "hunter" + "2"
    url = f"ftp://user:{secret}@host/run"
    with pytest.raises(OSError, match="ftp://host/run") as failure, translate_store_errors(url):
        raise RuntimeError(f"{url} rejected the password {secret}")
    assert secret not in "".join(traceback.format_exception(failure.value))


def test_open_local_path_downloads_files_and_directories(tmp_path):
    root = f"memory://{tmp_path.name}"
    contents = {"one.pt": b"1", "two.dcp/.metadata": b"2", "two.dcp/inner/shard": b"3"}
    fsspec.filesystem("memory").pipe({f"{root}/{name}": data for name, data in contents.items()})
    with open_local_path(f"{root}/one.pt") as path:
        assert (path.name, path.read_bytes()) == ("one.pt", b"1")
    assert not path.exists()
    with open_local_path(f"{root}/two.dcp") as path:
        assert [(path / name).read_bytes() for name in (".metadata", "inner/shard")] == [b"2", b"3"]
    with open_local_path(f"{root}/two.dcp", members=[".metadata"]) as path:
        assert list(path.iterdir()) == [path / ".metadata"]
    for missing in (f"{root}/three.pt", "three.pt"):
        with pytest.raises(FileNotFoundError), open_local_path(missing):
            pass
