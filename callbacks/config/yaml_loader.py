"""Reads a YAML or JSON file into plain data, within limits, and records the position of each value.

The data is built from libyaml's events, so no tag can create an object, and the limits apply while reading.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ...core.utils.plain_data import MAX_DEPTH, MAX_VALUES
from .errors import ConfigError, KeyPath

MAX_BYTES = 1_000_000
_KEYWORDS = {
    **dict.fromkeys(["", "~", "null", "Null", "NULL"]),
    **{form: True for word in ("true", "yes", "on") for form in (word, word.title(), word.upper())},
    **{form: False for word in ("false", "no", "off") for form in (word, word.title(), word.upper())},
}
# Decimal numbers only. In YAML 1.1, 3e-4 is a string, 010 is 8 and 1:30 is 90.
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:e[-+]?[0-9]+)?", re.IGNORECASE)
_NONFINITE = re.compile(r"[-+]?\.(?:inf|nan)", re.IGNORECASE)
_MAX_NUMBER_LENGTH = 64
_ESCAPE = re.compile(rb"\\\\|(\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})", re.IGNORECASE)
_SYNTAX_HINTS = {
    rb"^ *\t": "Indent with spaces, not tabs.",
    rb"\xc2\xa0": "The file has a no-break space, as from a web page: type a plain one.",
    rb"^```": "Remove the ``` lines.",
    rb"^ *//": "Start a comment with #, not //.",
}


class _Anchor(NamedTuple):
    value: Any
    value_count: int


class ConfigFile:
    """A file's `data`.

    Args:
        path: The YAML or JSON file.
        is_foreign: It is another project's config, so tags are ignored, `${...}` stays text, and the last
            of two equal keys applies, as in that project.

    Raises:
        ConfigError: The file is not valid YAML, or exceeds a limit.
    """

    def __init__(self, path: Path, *, is_foreign: bool = False) -> None:
        self._path = path
        self._is_foreign = is_foreign
        self._marks: dict[KeyPath, Any] = {}
        self._anchors: dict[str, _Anchor] = {}
        self._value_count = 0
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise self._create_error(f"A plan may have at most {MAX_BYTES:,} bytes. Is this the right file?")
        content = _ESCAPE.sub(_join_surrogates, content)
        self._events = yaml.parse(content, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        try:
            self.data = self._read_document()
        except yaml.MarkedYAMLError as error:
            context = (
                f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
            )
            reason = f"This is not valid YAML or JSON: {error.problem}{context}."
            hints = [
                hint for pattern, hint in _SYNTAX_HINTS.items() if re.search(pattern, content, re.MULTILINE)
            ]
            raise self._create_error(" ".join([reason, *hints]), mark=error.problem_mark) from None
        except yaml.reader.ReaderError as error:
            line = content.count(b"\n", 0, error.position) + 1
            reason = f"This is not UTF-8 text ({error.reason}). Save the plan as UTF-8."
            raise ConfigError(reason, (), f"{path}, line {line}") from None

    @contextmanager
    def add_error_source(self) -> Iterator[None]:
        """Give a `ConfigError` from the block the line and column of its key, or of the nearest parent."""
        try:
            yield
        except ConfigError as error:
            key_path = error.key_path
            while key_path and key_path not in self._marks:
                key_path = key_path[:-1]
            raise self._create_error(error.reason, error.key_path, self._marks.get(key_path)) from None

    def _create_error(self, reason: str, key_path: KeyPath = (), mark: Any = None) -> ConfigError:
        position = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        return ConfigError(reason, key_path, f"{self._path}{position}")

    def _read_document(self) -> Any:
        data = None
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                document = self._read_value(next(self._events), ())
                if data is not None and document is not None:
                    raise self._create_error(
                        "A file holds one plan, but a second starts here.", (), event.start_mark
                    )
                data = data if document is None else document
        if data is None:
            raise self._create_error(
                "The file is empty. A plan has lr, epochs, steps_per_epoch and callbacks."
            )
        return data

    def _read_value(self, event: Any, key_path: KeyPath) -> Any:
        mark = event.start_mark
        initial_count = self._value_count
        if key_path:
            self._marks.setdefault(key_path, mark)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                reason = f"*{event.anchor:.60} needs a whole &{event.anchor:.60} above it."
                raise self._create_error(reason, key_path, mark)
            self._count_values(self._anchors[event.anchor].value_count, key_path, mark)
            return self._anchors[event.anchor].value
        self._count_values(1, key_path, mark)
        if event.tag is not None and not self._is_foreign:
            reason = f"A plan is plain data and takes no tag; got {event.tag:.80}. Remove it."
            raise self._create_error(reason, key_path, mark)
        if isinstance(event, yaml.ScalarEvent):
            value = self._read_scalar(event, key_path)
        elif isinstance(event, yaml.MappingStartEvent):
            value = self._read_mapping(key_path)
        else:
            value = []
            while not isinstance(item := next(self._events), yaml.SequenceEndEvent):
                value.append(self._read_value(item, (*key_path, len(value))))
        if event.anchor:
            self._anchors[event.anchor] = _Anchor(value, self._value_count - initial_count)
        return value

    def _count_values(self, count: int, key_path: KeyPath, mark: Any) -> None:
        self._value_count += count
        if self._value_count > MAX_VALUES or len(key_path) > MAX_DEPTH:
            reason = (
                f"A plan may hold at most {MAX_VALUES:,} values, aliases expanded, nested {MAX_DEPTH} deep."
            )
            raise self._create_error(reason, key_path[:1], mark)

    def _read_mapping(self, key_path: KeyPath) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise self._create_error("A key must be a name.", key_path, event.start_mark)
            key = event.value
            child_path = (*key_path, key)
            if key in mapping and not self._is_foreign:
                line = self._marks[child_path].line + 1
                reason = f"The key {key!r:.80} is a duplicate of the one on line {line}. Keep one."
                raise self._create_error(reason, child_path, event.start_mark)
            self._marks[child_path] = event.start_mark
            mapping[key] = self._read_value(next(self._events), child_path)
        bases = mapping.pop("<<", [])
        for base in bases if isinstance(bases, list) else [bases]:
            if not isinstance(base, dict):
                raise self._create_error("<< takes mappings.", key_path, self._marks[(*key_path, "<<")])
            mapping.update({key: value for key, value in base.items() if key not in mapping})
        return mapping

    def _read_scalar(self, event: Any, key_path: KeyPath) -> Any:
        text = event.value
        is_ignored = bool(key_path) and str(key_path[0]).startswith("x-")
        if "${" in text and not (is_ignored or self._is_foreign):
            reason = (
                f"{text!r:.80} is an interpolation. Write the value, or read the file with OmegaConf.load."
            )
            raise self._create_error(reason, key_path, event.start_mark)
        if event.style or len(text) > _MAX_NUMBER_LENGTH:
            return text
        if _INTEGER.fullmatch(text):
            return int(text)
        if _FLOAT.fullmatch(text):
            return float(text)
        return float(text.replace(".", "")) if _NONFINITE.fullmatch(text) else _KEYWORDS.get(text, text)


def _join_surrogates(match: re.Match[bytes]) -> bytes:
    """JSON escapes a character past U+FFFF as a surrogate pair, which libyaml rejects."""
    return b"\\U%08x" % ord(json.loads(b'"%s"' % match[1])) if match[1] else match[0]
