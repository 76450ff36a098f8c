"""Reading JSON that is nearly all numbers.

Its long arrays never become Python objects, and are parsed a piece at a time. So the largest body takes
little more memory than its tensors, and never holds the GIL for long.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson
import simdjson
from numpy.typing import NDArray

from gmlaas_shared.errors import Invalid, TooLarge

Body = bytes | memoryview

LONG = 1024  # bytes of an array, from which it is left as text
MAX_REST = 64 * 2**10  # bytes of a document besides such arrays
PIECE = 64 * 2**10

_ARRAY = re.compile(rb'\w"\s*:\s*(?=\[)')  # a quote after a letter can only end a string
_NUMBER = b"0123456789+-.eE \t\r\n"


def parse_object(body: Body) -> dict[str, Any]:
    """A long array that holds no string comes back as a `memoryview` of its text, for `to_array`."""
    text = bytes(body)
    rest, arrays = _cut_out_arrays(text) if len(text) > LONG else ([text], [])
    try:
        document = orjson.loads(b"[]".join(rest))
    except orjson.JSONDecodeError as error:
        near = error.doc[error.pos : error.pos + 16]
        where = f"near {near!r}" if near else "is it truncated?"
        raise Invalid(f"the body is not valid JSON: {error.msg} ({where})") from None
    if not isinstance(document, dict):
        raise Invalid("the body must be a JSON object")
    if not arrays:
        return document
    # orjson has refused deep nesting and any NaN of the sender's, so each NaN here stands for an array.
    return dict(json.loads(b"NaN".join(rest), parse_constant=lambda _: arrays.pop(0)))


def to_array(name: str, data: object, dtype: np.dtype[Any], most: int | None = None) -> NDArray[Any]:
    """A list of numbers, or of equally long lists, with `most` in all. No string or boolean is coerced."""
    wanted = "numbers" if dtype.kind == "f" else f"{dtype.name.upper()} integers"
    only_numbers = f"{name} must hold only {wanted}"
    if not isinstance(data, list | memoryview):
        raise Invalid(f"{name} must be a list")
    try:
        text = orjson.dumps(data) if isinstance(data, list) else data
        values = np.empty(min(len(text) // 2, most or len(text)), dtype)  # untouched pages cost nothing
        values, marks = _numbers(name, text, values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Invalid(only_numbers + (f", not {error}" if isinstance(error, _Stray) else "")) from None
    shape = _shape(name, marks, only_numbers)
    if not values.size and shape[-1] == 1:  # `[]` has the marks of `[0]`
        shape[-1] = 0
    if values.size != shape[0] * (shape[1] if len(shape) == 2 else 1):
        raise Invalid(f"{only_numbers}, in one list or in rows of one length")
    return values.reshape(shape)


class _Stray(ValueError):
    """Text that is no number."""


def _cut_out_arrays(body: bytes) -> tuple[list[bytes], list[memoryview]]:
    """The text between the long arrays, and those arrays."""
    rest: list[bytes] = []
    arrays: list[memoryview] = []
    kept_from, at, room = 0, 0, MAX_REST
    while found := _ARRAY.search(body, at, kept_from + room):
        at = found.end()
        quote = body.find(b'"', at)
        stop = body.find(b"}", at, len(body) if quote < 0 else quote)
        if (stop := quote if stop < 0 else stop) < 0:
            raise Invalid("the body is not valid JSON: it ends inside an object (is it truncated?)")
        end = body.rfind(b"]", at, stop) + 1
        if end - at >= LONG:
            rest.append(body[kept_from:at])
            arrays.append(memoryview(body)[at:end])
            room -= at - kept_from
            kept_from = at = end
    if len(body) - kept_from > room:
        raise TooLarge(f"besides lists of numbers, the JSON may take {MAX_REST} bytes at most")
    return [*rest, body[kept_from:]], arrays


def _numbers(name: str, text: bytes | memoryview, values: NDArray[Any]) -> tuple[NDArray[Any], bytearray]:
    """An array's numbers, written into `values`, and its marks: the brackets and commas."""
    parser, marks, depth, count, dtype = simdjson.Parser(), bytearray(), 0, 0, values.dtype
    for piece in _pieces(text):
        own = piece.translate(None, _NUMBER)
        if stray := own.translate(None, b"[],"):
            raise _Stray(repr(piece[max(0, piece.index(stray[:1]) - 8) :][:24].decode(errors="replace")))
        before, depth = depth, depth + own.count(b"[") - own.count(b"]")
        array: Any = parser.parse(b"[" * before + piece + b"]" * depth)
        if dtype.kind != "f":
            wide: NDArray[Any] = np.frombuffer(array.as_buffer(of_type="i"), np.int64)
        else:
            wide = np.frombuffer(array.as_buffer(of_type="d"), np.float64)
        del array  # the parser serves one document at a time
        narrow = values[count : (count := count + len(wide))]
        if count > len(values):
            raise TooLarge(f"{name} has too many values; the limit is {len(values)} per request")
        with np.errstate(over="ignore"):  # a float that is too large becomes infinite, and is refused later
            narrow[:] = wide
        if dtype.kind != "f" and dtype != np.int64 and (narrow != wide).any():
            raise ValueError
        marks += own + b","
    return values[:count], marks


def _pieces(text: bytes | memoryview) -> Iterator[bytes]:
    """Cut at commas, which are left out."""
    at = 0
    while len(text) - at > PIECE:
        window = bytes(text[at : at + PIECE])
        yield (piece := window[: window.rindex(b",")])
        at += len(piece) + 1
    yield bytes(text[at:])


def _shape(name: str, marks: bytearray, only_numbers: str) -> list[int]:
    """From marks such as `[,,],` or `[[,],[,]],`."""
    if not marks.startswith(b"[["):
        return [len(marks) - 2]
    width = marks.index(b"]") - 1
    row = b"[" + b"," * (width - 1) + b"],"
    marks[-2:] = b"," + b" " * (-(len(marks) - 2) % len(row))
    uneven = np.frombuffer(marks, f"S{len(row)}", offset=1) != row
    if uneven[0]:
        raise Invalid(f"{only_numbers}, in lists at most two deep")
    if uneven.any():
        raise Invalid(f"{name} is ragged: row {uneven.argmax()} is not a list of {width} values like row 0")
    return [len(uneven), width]
