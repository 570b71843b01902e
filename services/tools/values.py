"""The JSON form of values that msgspec cannot encode by itself, such as those of numpy and pandas."""

import collections
import datetime
import fractions
import ipaddress
import json
import math
import os
import re
import sys
from collections.abc import Callable, Mapping, MappingView
from decimal import Decimal
from typing import Any

import msgspec

WRITTEN_AS_TEXT = (
    ipaddress.IPv4Address,
    ipaddress.IPv6Address,
    ipaddress.IPv4Network,
    ipaddress.IPv6Network,
    fractions.Fraction,
    complex,
)
"""Classes whose instances are made from a string, and give it back from `str`."""

_PLAIN: dict[Any, Callable[[Any], Any]] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    bytes: bytes,
    Decimal: Decimal,
    datetime.date | datetime.time: lambda value: value.isoformat(),
    datetime.timedelta: lambda value: datetime.timedelta(value.days, value.seconds, value.microseconds),
    os.PathLike: os.fspath,
    re.Pattern: lambda value: value.pattern,
    WRITTEN_AS_TEXT: str,
    Mapping: dict,
    collections.deque | range | MappingView: list,
    msgspec.Raw: msgspec.json.decode,
}
"""By class, how to make a plainer value. msgspec encodes most built-in types, but not their subclasses."""


def to_json(value: Any) -> Any:
    """Convert what msgspec cannot encode by itself. This is its `enc_hook`."""
    if hasattr(value, "__pydantic_serializer__"):
        written = value.model_dump(mode="json", by_alias=True, fallback=plain_data)
        return _with_infinities(written, value.model_dump(by_alias=True))
    # A value can be of these libraries only if the program has imported them.
    if (pandas := sys.modules.get("pandas")) and (plain := _of_pandas(value, pandas)) is not value:
        return plain
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray | numpy.generic):
        return _of_numpy(value, numpy)
    for kind, make_plain in _PLAIN.items():
        if isinstance(value, kind):
            return make_plain(value)
    raise TypeError(f"{type(value).__name__} has no form in JSON")


def plain_data(value: Any) -> Any:
    """Return a value as dicts, lists, strings and numbers. Raises `TypeError` if it has no such form."""
    return msgspec.to_builtins(value, enc_hook=to_json, str_keys=True)


def has_loose_form(kind: Any) -> bool:
    """Say whether `to_json` can write this class's values, though no schema is known for them."""
    if not isinstance(kind, type):
        return False
    if kind.__module__.partition(".")[0] in ("numpy", "pandas"):
        return True
    described = msgspec.inspect.CustomType
    return (
        issubclass(kind, str | int | float | dict | list)
        and type(msgspec.inspect.type_info(kind)) is described
    )


def stated_default(value: Any) -> dict[str, Any]:
    """Return a schema's `default`, or nothing for one that JSON cannot show, such as a sentinel."""
    try:
        return {"default": json.loads(json.dumps(plain_data(value), allow_nan=False))}
    except (TypeError, ValueError):
        return {}


def _of_numpy(value: Any, numpy: Any) -> Any:
    kind = value.dtype.kind
    if kind in "mM":  # `tolist` would give a count of nanoseconds.
        exact = numpy.datetime_as_string(value) if kind == "M" else value.astype(str)
        return numpy.where(numpy.isnat(value), None, exact).tolist()
    if kind == "f" and value.dtype.itemsize != 8:  # By way of text, a float32's 0.1 stays 0.1.
        return value.astype(str).astype(float).tolist()
    return value.tolist()


def _of_pandas(value: Any, pandas: Any) -> Any:
    """A table is a list of rows. An index is kept unless it only numbers them."""
    if value is pandas.NA or value is pandas.NaT:
        return None
    if isinstance(value, pandas.Period | pandas.Interval):
        return str(value)
    if isinstance(value, pandas.Index | pandas.api.extensions.ExtensionArray):
        return value.tolist()
    if not isinstance(value, pandas.Series | pandas.DataFrame):
        return value
    index = value.index
    numbered = index.names == [None] and index.equals(pandas.RangeIndex(len(index)))
    if isinstance(value, pandas.Series):
        if numbered:
            return value.tolist()
        if index.is_unique and index.nlevels == 1:
            return dict(zip(map(_label, index), value.tolist(), strict=True))
        value = value.to_frame("value" if value.name is None else value.name)
    table = value if numbered else value.reset_index(allow_duplicates=True)
    labels: dict[str, None] = {}
    for label in map(_label, table.columns):
        while label in labels:
            label += "_"
        labels[label] = None
    return [dict(zip(labels, row, strict=True)) for row in table.itertuples(index=False, name=None)]


def _label(key: Any) -> str:
    if isinstance(key, tuple):
        return " ".join(map(_label, key)).strip()
    return key.isoformat() if isinstance(key, datetime.date) else str(key)


def _with_infinities(written: Any, original: Any) -> Any:
    """Put back each NaN or infinity that pydantic has written as None, as in a field of type `Any`."""
    if written is None and isinstance(original, float) and not math.isfinite(original):
        return original
    if isinstance(written, dict) and isinstance(original, dict) and len(written) == len(original):
        return dict(zip(written, map(_with_infinities, written.values(), original.values()), strict=True))
    if isinstance(written, list) and isinstance(original, list | tuple) and len(written) == len(original):
        return list(map(_with_infinities, written, original))
    return written
