"""Cells that hold several numbers without square brackets, such as DGL's `0.5, 0.25` and Neo4j's `0.5;0.25`."""

import re
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.values import EMPTY_TEXT, NULL_TEXT, cast_to_text
from pathgcn.pipeline.sources.tabular.cells import is_text_type
from pathgcn.pipeline.sources.tabular.node_rows import normalize_name
from pathgcn.pipeline.sources.tabular.row_batch import RowBatch

_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_SEPARATORS = (r"\s*,\s*", r"\s*;\s*", r"\s*\|\s*", r"\s+")
_VECTOR_PATTERNS = [rf"^([({{]?{_NUMBER}({separator}{_NUMBER})+[)}}]?)?$" for separator in _SEPARATORS]
_VECTOR_NAME = re.compile(r".*(feats?|features?|emb|embeddings?|vec|vectors?)")
# Such as 1,234.5 or 1,23,456 or 1.234,5.
_GROUPED_NUMBER = r"^([-+]?\d{1,3}((,\d\d)*([, ]\d{3})+(\.\d+)?|(\.\d{3})*,\d+))?$"
_VECTOR_SYNTAX = r"\.|, |,.*,|^[({]"  # No single number with a decimal comma has these.
_DECIMAL_SYNTAX = r",0\d|^-0,"  # No pair of integers has these.


def split_vectors(values: pa.Array) -> pa.Array:
    """Lists of the numbers in each cell, as text. An empty cell gives a null."""
    text = pc.utf8_trim(cast_to_text(values), "(){}[] ")
    return pc.split_pattern_regex(pc.if_else(pc.equal(text, EMPTY_TEXT), NULL_TEXT, text), "|".join(_SEPARATORS))


@dataclass
class VectorProfile:
    """Whether every non-empty cell of a column is the same count of numbers with the same separator."""

    name: str
    width: int = 0
    pattern: str = ""
    example: str = ""
    is_rejected: bool = False
    may_be_grouped_number: bool = True
    has_vector_syntax: bool = False
    has_decimal_syntax: bool = False

    def update(self, rows: RowBatch, index: int) -> None:
        self.is_rejected |= not is_text_type(rows.columns[index].type)
        if self.is_rejected:
            return
        text = cast_to_text(rows.columns[index])
        if not self.pattern:
            row, cell = next(((row, cell) for row, scalar in enumerate(text) if (cell := scalar.as_py())), (0, ""))
            if not cell:
                return
            self.pattern = next((pattern for pattern in _VECTOR_PATTERNS if re.match(pattern, cell)), "")
            self.example = f"{rows.format_location(row, self.name)}: {cell[:60]!r}"
        if not self.pattern or not pc.all(pc.match_substring_regex(text, self.pattern)).as_py():
            self.is_rejected = True
            return
        for width in pc.unique(pc.list_value_length(split_vectors(text.filter(pc.not_equal(text, ""))))).to_pylist():
            self.width = self.width or width
            self.is_rejected |= width != self.width
        self.may_be_grouped_number &= pc.all(pc.match_substring_regex(text, _GROUPED_NUMBER)).as_py()
        self.has_vector_syntax |= pc.any(pc.match_substring_regex(text, _VECTOR_SYNTAX)).as_py()
        self.has_decimal_syntax |= pc.any(pc.match_substring_regex(text, _DECIMAL_SYNTAX)).as_py()

    def is_vector(self, delimiter: str | None) -> bool:
        """Raises for cells such as `1,5`, unless the name, the table's `delimiter` or a cell tells what they are."""
        if self.is_rejected or not self.width:
            return False
        is_comma_pair = self.pattern == _VECTOR_PATTERNS[0] and not self.has_vector_syntax
        if is_comma_pair and (delimiter == ";" or self.has_decimal_syntax):
            return False
        if _VECTOR_NAME.fullmatch(normalize_name(self.name)):
            return True
        if is_comma_pair:
            raise PathGCNError(
                f"{self.example} may be two numbers, or one with a comma in it. Name the column in --vector or "
                "--numeric."
            )
        return self.has_vector_syntax and not self.may_be_grouped_number
