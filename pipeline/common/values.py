"""The canonical form of a category or class value, which is the same in every file format."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# What tools write for a missing number, date or boolean. An infinite number counts as missing.
MISSING_PATTERN = (
    r"(?i)^(|na|n/a|#n/a|<na>|nan|nat|null|\\n|none|-|\?|#div/0!|[-+]?inf(inity)?|0000-00-00( 00:00:00)?)$"
)
BOOLEAN_NUMBERS = {"false": 0.0, "true": 1.0, "no": 0.0, "yes": 1.0, "n": 0.0, "y": 1.0, "f": 0.0, "t": 1.0}
BINARY_NUMBERS = {"0": 0.0, "1": 1.0, "0.0": 0.0, "1.0": 1.0}
# Arrow takes longer to convert a Python value than to apply a function to a small array.
EMPTY_TEXT, NULL_TEXT = pa.scalar(""), pa.scalar(None, pa.string())
EMPTY_CODE, UNSEEN_CODE = -1, -2  # In place of a category's index.

_MAX_LISTED_NAMES = 5
_WHOLE_FLOAT = re.compile(r"(-?(?:0|[1-9][0-9]*))\.0+")
# The exponent needs a sign, as every writer of floats gives it, so that a code such as `1e5` stays as it is.
_EXPONENT_FLOAT = re.compile(r"-?[1-9](\.[0-9]+)?[eE][-+][0-9]{1,3}")
_TIMESTAMP = re.compile(r"(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d)(?:(\.\d*[1-9])0*|\.0+)?(Z|[-+]\d\d:?\d\d)?")


def canonicalize_value(value: object) -> str:
    """The canonical text of `value`, or "" for None and a float NaN. Applying it twice changes nothing.

    `True` and `TRUE` become `true`, `5411.0` becomes `5411`, `1e-05` becomes `0.00001`, timestamps get one ISO 8601
    spelling, and text is trimmed and normalised to NFC. `007` and `7`, `1.10` and `1.1`, `Cat` and `cat` stay distinct.
    """
    if value is None or (isinstance(value, float) and value != value):
        return ""
    text = unicodedata.normalize("NFC", str(value)).strip()
    if text.lower() in ("true", "false"):
        return text.lower()
    if _EXPONENT_FLOAT.fullmatch(text):
        text = format(Decimal(text).normalize(), "f")
    if match := _WHOLE_FLOAT.fullmatch(text):
        text = match[1]
    if match := _TIMESTAMP.fullmatch(text):
        date, time, fraction, zone = match.groups("")
        suffix = time + fraction + zone.replace(":", "").replace("+0000", "Z")
        return date if suffix == "00:00:00" else f"{date} {suffix}"
    return "0" if text == "-0" else text


def select_boolean_numbers(values: Iterable[str]) -> dict[str, float]:
    """The entries of `BOOLEAN_NUMBERS` that apply in a column with these values. A letter needs its opposite."""
    words = {value.strip().lower() for value in values}
    letters = "".join(pair for pair in ("ny", "ft") if words >= set(pair))
    return {word: number for word, number in BOOLEAN_NUMBERS.items() if len(word) > 1 or word in letters}


def cast_to_text(values: pa.Array) -> pa.Array:
    """Arrow's text for each value, or "" for a null and a float NaN."""
    if pa.types.is_floating(values.type):
        values = pc.if_else(values.is_null(nan_is_null=True), None, values)
    text = values if values.type == pa.string() else values.cast(pa.string())
    return pc.coalesce(text, EMPTY_TEXT) if text.null_count else text


def canonicalize_array(values: pa.Array) -> pa.Array:
    """`canonicalize_value` of each element, as a string array. Python runs once for each distinct value."""
    encoded = cast_to_text(values).dictionary_encode()
    return pa.array(map(canonicalize_value, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)


def format_names(names: Sequence[object]) -> str:
    """The first few, for an error message."""
    text = ", ".join(map(repr, names[:_MAX_LISTED_NAMES])) or "none"
    return f"{text} and {len(names) - _MAX_LISTED_NAMES:,} more" if len(names) > _MAX_LISTED_NAMES else text


class CategoryIndex:
    """Finds values among `categories` by canonical form.

    Stores and runs of version 0.1.0 may hold several spellings of one value, so an equal spelling takes precedence.
    """

    def __init__(self, categories: Sequence[object]) -> None:
        self._categories = categories
        self._exact_codes = {"": EMPTY_CODE} | {str(category): code for code, category in enumerate(categories)}

    @cached_property
    def _canonical_codes(self) -> dict[str, int]:
        codes = {canonicalize_value(category): code for code, category in reversed(list(enumerate(self._categories)))}
        return {"": EMPTY_CODE} | codes

    def find_code(self, value: object) -> int:
        code = self._exact_codes.get(str(value))
        return self._canonical_codes.get(canonicalize_value(value), UNSEEN_CODE) if code is None else code

    def find_codes(self, values: pa.Array) -> np.ndarray:
        """The index of each value's category, `EMPTY_CODE` or `UNSEEN_CODE`."""
        text = values if values.type in (pa.string(), pa.large_string()) else cast_to_text(values)
        encoded = text.dictionary_encode("encode")
        codes = np.array([self.find_code(value or "") for value in encoded.dictionary.to_pylist()], np.int32)
        return np.asarray(codes[np.asarray(encoded.indices)])
