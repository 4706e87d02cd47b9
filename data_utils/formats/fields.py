"""Parsing XML and JSON annotations, and taking values out of them. A ValueError says what is wrong with a value."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lxml import etree

from data_utils.classes import clean_name
from data_utils.errors import BadFile
from data_utils.io.files import number, read_bytes


def read_xml(path: Path, limit: int) -> Any:
    # Bytes, so that the parser honours the file's own encoding. No entity is expanded and nothing is fetched.
    parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True)
    try:
        root = etree.fromstring(read_bytes(path, limit).lstrip(), parser)
    except etree.XMLSyntaxError as error:
        raise BadFile(path, f"is cut off or not valid XML ({error.msg})") from error
    if next(root.iter(etree.Entity), None) is not None:
        raise BadFile(path, "uses XML entities, which are not resolved; write their text out")
    return root


def records(value: object, what: str) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(record, dict) for record in value):
        raise ValueError(f"it has no list of {what}")
    return value


def numbers(fields: Any, *keys: str) -> list[float]:
    """Read numbers from a JSON object or an XML element."""
    return [number(fields.get(key) if hasattr(fields, "get") else None, key) for key in keys]


def stated_size(fields: Mapping[str, Any], width: str = "width", height: str = "height") -> list[float] | None:
    try:
        return numbers(fields, width, height)
    except ValueError:
        return None  # the image itself says how large it is


def class_name(value: object, what: str = "its label") -> str:
    if not isinstance(value, str | int) or not (name := clean_name(str(value))):
        raise ValueError(f"{what} is missing")
    return name


def is_true(value: object) -> bool:
    return str(value).strip().lower() in ("1", "1.0", "true", "yes")
