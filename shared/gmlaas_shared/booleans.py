"""pydantic takes `false` for 0 and `true` for 1, so `after = false` would mean "from the start"."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import InitErrorDetails, PydanticCustomError

Location = tuple[str | int, ...]

SEQUENCES = list, tuple, set, frozenset


def without_booleans[Model: BaseModel](model: Model, given: Mapping[str, Any]) -> Model:
    """`model`, as it was validated from `given`. A ValidationError if a boolean became a number in it."""
    if places := list(_turned_into_numbers(given, model, ())):
        cause = PydanticCustomError("boolean", 'expected a number (or "off", where allowed), not a boolean')
        details = [InitErrorDetails(type=cause, loc=place, input=None) for place in places]
        raise ValidationError.from_exception_data(type(model).__name__, details)
    return model


def _turned_into_numbers(given: Any, read: Any, place: Location) -> Iterator[Location]:
    if isinstance(read, BaseModel):
        aliases = {field.alias: name for name, field in type(read).model_fields.items() if field.alias}
        read = vars(read) | {alias: getattr(read, name) for alias, name in aliases.items()}
    if isinstance(given, bool):
        if isinstance(read, int | float) and not isinstance(read, bool):
            yield place
    elif isinstance(given, Mapping) and isinstance(read, Mapping):
        for name, value in given.items():
            yield from _turned_into_numbers(value, read.get(name), (*place, name))
    elif isinstance(given, SEQUENCES) and isinstance(read, SEQUENCES):
        for index, (value, own) in enumerate(zip(given, read, strict=False)):
            yield from _turned_into_numbers(value, own, (*place, index))
