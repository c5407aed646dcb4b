"""Tells local paths from fsspec URLs, and reads either as a local path."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import create_import_error

_URL = re.compile(r"([a-z][a-z0-9+.-]+::)*[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_USER_INFO = re.compile(r"(?<=://)(?:[^/:@]*:(?!:)(?:(?!::)[^@])*|[^/:@]*)@(?:[^/@]*@)*")
"""`user@` or `user:password@`. A password may contain an unescaped "/" or "@"."""
_QUERY = re.compile(r"\?[^:]*(?::(?!:)[^:]*)*")


def is_url(location: object) -> bool:
    """Whether `location` is a URL such as "s3://bucket/run", and not a local path."""
    return isinstance(location, str) and _URL.match(location) is not None


def redact_url(location: str | os.PathLike[str]) -> str:
    """`location` as text without a URL's user, password and query. Use it in every message and record."""
    text = os.fspath(location)
    return _QUERY.sub("", _USER_INFO.sub("", text)) if is_url(text) else str(text)


def redact_message(message: str, url: str) -> str:
    """`message`, which a store's library wrote, with every credential of `url` removed."""
    from urllib.parse import quote, unquote

    message = message.replace(url, redact_url(url))
    user_infos = [match.removesuffix("@") for match in _USER_INFO.findall(url)]
    secrets = [part for each in user_infos for part in (each, each.partition(":")[2])]
    for query in _QUERY.findall(url):
        secrets += [query[1:], *(pair.partition("=")[2] for pair in query.split("&"))]
    forms = {form for secret in secrets for form in (secret, unquote(secret), quote(secret, safe="")) if form}
    for form in sorted(forms, key=len, reverse=True):
        message = re.sub(rf"(?<![^\W_]){re.escape(form)}(?![^\W_])", "***", message)
    return message


@contextmanager
def translate_store_errors(url: str) -> Iterator[None]:
    """Raise any error of a store's library as an `OSError` whose traceback holds no credential of `url`."""
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        kinds = (FileNotFoundError, PermissionError)
        kind: type[OSError] = next((each for each in kinds if isinstance(error, each)), OSError)
        message = f"{redact_url(url)}: {type(error).__name__}: {redact_message(str(error), url)}"
        raise kind(message) from (error if redact_url(url) == url else None)


def open_file_system(url: str) -> tuple[Any, str]:
    """The fsspec file system of `url`, and the path in it.

    Raises:
        ImportError: The package for the URL's protocol is not installed.
    """
    import fsspec  # type: ignore[import-untyped, unused-ignore]

    try:
        with translate_store_errors(url):
            file_system, path = fsspec.url_to_fs(url)
    except ImportError:
        if url.startswith(("s3://", "s3a://")):
            raise create_import_error("s3fs", "s3") from None
        raise
    file_system.invalidate_cache()  # another process may have written since the last listing
    return file_system, path


@contextmanager
def open_local_path(
    location: str | os.PathLike[str], members: Collection[str] | None = None
) -> Iterator[Path]:
    """A local path from which to read `location`, a file or a directory, until the block ends.

    A local path is yielded as it is. A URL is downloaded under its own name into a temporary directory.

    Args:
        location: A local path or an fsspec URL.
        members: If `location` is a directory at a URL, download only the files with these relative paths.

    Raises:
        FileNotFoundError: Nothing exists at `location`.
        OSError: The store is unreachable, or the download failed.
    """
    if not is_url(location):
        path = Path(location).expanduser()
        path.stat()
        yield path
        return
    url = os.fspath(location)
    file_system, root = open_file_system(url)
    root = root.rstrip("/")
    with tempfile.TemporaryDirectory(prefix="epochend-") as directory:
        path = Path(directory, Path(redact_url(url)).name)
        with translate_store_errors(url):
            if file_system.info(root)["type"] != "directory":
                file_system.get_file(root, str(path))
            else:
                path.mkdir()
                for key in file_system.find(root):
                    member = key.removeprefix(f"{root}/")
                    target = path / member
                    if (members is None or member in members) and target.resolve().is_relative_to(
                        path.resolve()
                    ):
                        target.parent.mkdir(parents=True, exist_ok=True)
                        file_system.get_file(key, str(target))
        yield path
