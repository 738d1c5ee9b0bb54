"""One table that may be saved as a directory of parts, as Spark and Dask do."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.sources.files import TEXT_SUFFIXES, is_hidden, reject_transactional_table
from pathgcn.pipeline.sources.tabular.table import RowBatch, Table


def list_part_files(path: Path) -> list[Path]:
    """The file itself, or the files of a directory, except hidden files and empty text files."""
    if not path.is_dir():
        return [path]
    reject_transactional_table(path)
    parts = sorted(part for part in path.iterdir() if not is_hidden(part.name))
    for part in parts:
        if part.is_dir():  # A name such as `label=a` replaces a column.
            raise PathGCNError(
                f"{part} is a directory inside a table. Save the parts in one directory, with all their columns."
            )
    parts = [part for part in parts if part.stat().st_size or part.suffix not in TEXT_SUFFIXES]
    if not parts:
        raise PathGCNError(f"{path} is empty: it holds no table. Export it again.")
    return parts


def read_parts(
    tables: Sequence[Table], has_header: bool = True, columns: list[int] | None = None
) -> Iterator[RowBatch]:
    """The given `columns`, by default all, of every part. The parts must agree on their columns."""
    first, types = tables[0], dict[str, pa.DataType]()
    columns = list(range(len(first.names))) if columns is None else columns
    names = [first.names[index] for index in columns]
    for table in tables:
        has_same_columns = table.names == first.names if has_header else len(table.names) == len(first.names)
        if not has_same_columns or table.delimiter != first.delimiter:
            raise PathGCNError(
                f"{table.path} differs from {first.path} in its header or separator. Save all parts alike, each with "
                "the header, and keep other files out of their directory."
            )
        for rows in table.read(columns, has_header):
            for name, values in zip(names, rows.columns, strict=True):
                if values.type != pa.null() and types.setdefault(name, values.type) != values.type:
                    raise PathGCNError(
                        f"{table.path}, column {name!r} is {values.type}, but {types[name]} in an earlier part. Save "
                        "all parts with one schema."
                    )
            yield rows
