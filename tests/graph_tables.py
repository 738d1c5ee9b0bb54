"""Small stores from node tables that tests describe as columns."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from pathgcn.pipeline import preprocess


def create_store(path, columns, edges=None, file_format="csv", **options):
    """`edges` holds pairs of row numbers. By default each row is linked to the next."""
    source, table = path.with_name(f"{path.name}-source"), pa.table(columns)
    source.mkdir(exist_ok=True)
    if edges is None:
        edges = [(row, row + 1) for row in range(len(table) - 1)]
    ends = np.array(edges, np.int64).reshape(-1, 2).T
    edge_table = pa.table({"source": table["id"].take(ends[0]), "target": table["id"].take(ends[1])})
    pa.csv.write_csv(edge_table, source / "edges.csv")
    nodes = source / f"nodes.{file_format}"
    (pa.csv.write_csv if file_format == "csv" else pq.write_table)(table, nodes)
    preprocess(source / "edges.csv", path, nodes=nodes, walk_sets=1, walks=2, overwrite=True, **options)
    return path
