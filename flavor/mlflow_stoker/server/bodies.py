"""Reads a request's body as JSON or a form, within the limits."""

import json
from json.scanner import py_make_scanner  # type: ignore[attr-defined]
from typing import Any

from ..cancellation import raise_if_stopped
from ..errors import InputError
from . import limits

_AT_ONCE = 2**20  # bytes that the parser in C is given
JSON, CSV, PARQUET = "application/json", "text/csv", "application/vnd.apache.parquet"
FORM = "multipart/form-data"
_MAX_FIELDS = 64


class _Decoder(json.JSONDecoder):
    """For a large body. The parser in C holds the interpreter's lock to its end, which can be
    seconds in which no health check is answered."""

    def __init__(self) -> None:
        super().__init__(object_pairs_hook=_build_object)
        self.scan_once = py_make_scanner(self)


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    raise_if_stopped()
    limits.check_members(len(pairs))
    return dict(pairs)


def read_json_object(body: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(body, cls=_Decoder if len(body) > _AT_ONCE else None)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"The body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InputError("The body should be a JSON object.")
    limits.check_count(len(fields), limits.MAX_COLUMNS, "fields")
    return fields


def read_form(content_type: str, body: bytes) -> dict[str, Any]:
    """A file is its bytes, and any other field its text. One named `name[]` is a list."""
    from python_multipart import create_form_parser

    if not content_type.lower().startswith(FORM):
        raise limits.HttpError(
            415, f"The Content-Type should be {FORM}, not {content_type!r:.200}."
        )
    parts: list[tuple[bytes, Any]] = []

    def add(name: bytes | None, value: str | bytes) -> None:
        parts.append((name or b"", value))
        if len(parts) > _MAX_FIELDS:
            raise InputError(f"The form has more than the limit of {_MAX_FIELDS} fields.")

    try:
        parser = create_form_parser(
            {"Content-Type": content_type.encode("latin-1")},
            lambda field: add(field.field_name, (field.value or b"").decode()),
            lambda file: add(file.field_name, file.file_object.getvalue()),  # type: ignore[union-attr]
            config={"MAX_MEMORY_FILE_SIZE": limits.MAX_BODY_BYTES},
        )
        parser.write(body)
        parser.finalize()
        named = [(name.decode(), value) for name, value in parts]
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"The body is not valid {FORM}: {error!s:.200}") from None
    fields: dict[str, Any] = {}
    for name, value in named:
        if (plain := name.removesuffix("[]")) in fields and not isinstance(fields[plain], list):
            raise InputError(f"The form has the field {plain!r:.200} twice.")
        fields[plain] = value if plain == name else [*fields.get(plain, ()), value]
    return fields
