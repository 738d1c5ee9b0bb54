"""Name the format of a file that is not a table, so that it is never parsed as delimited text."""

import re
from pathlib import Path

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.sources.files import get_content_suffix, read_head

_CONVERT = "Save its edges and nodes as CSV or Parquet tables."
_CONVERT_GRAPH = "Convert it to GraphML or to an edge table, for example with NetworkX."
_PASS_AS_SOURCE = "Give it as the source, without compression."

# Each format's name, its suffixes, a pattern for the start of its content, and the remedy.
_FORMATS: list[tuple[str, str, bytes | None, str]] = [
    ("a spreadsheet", ".xlsx .xlsm .xls .ods", rb"\xd0\xcf\x11\xe0", "Save it as CSV."),
    ("a Python pickle", ".pkl .pickle .gpickle", rb"\x80[\x02-\x05]", f"pathgcn loads no pickle. {_CONVERT}"),
    ("a PyTorch file", ".pt .pth", None, "Load it in Python and pass the PyG data to pathgcn.pipeline.preprocess."),
    ("a tar archive", ".tar .tgz", rb"(?s).{257}ustar", "Unpack it and name the directory."),
    ("an archive", ".7z .rar", None, "Unpack it and name the directory."),
    ("a Parquet file", ".parquet .pq", rb"PAR1[\x00-\x1f]", "Name it *.parquet, without further compression."),
    ("an Arrow file", ".arrow .feather", rb"ARROW1\0", "Name it *.arrow, without further compression."),
    ("a NumPy file", ".npy .npz", rb"\x93NUMPY", "Give it as the source or as --features, without compression."),
    ("a MATLAB file", ".mat", rb"MATLAB \d", "Name it *.mat and give it as the source, without compression."),
    ("a gzip file", "", rb"\x1f\x8b", "Name it *.gz."),
    ("a zip archive", "", rb"PK\x03\x04", "Name it *.zip."),
    ("an HDF5 file", ".h5 .hdf5 .h5ad", rb"\x89HDF", _CONVERT),
    ("an SQLite database", ".sqlite", rb"SQLite format", _CONVERT),
    ("an Avro file", ".avro", rb"Obj\x01", _CONVERT),
    ("an ORC file", ".orc", None, _CONVERT),
    ("an R data file", ".rds .rda .rdata", None, _CONVERT),
    ("a DGL file", ".dgl", None, _CONVERT),
    ("a graph-tool file", ".gt", None, _CONVERT_GRAPH),
    ("a Matrix Market file", "", rb"(?i)%%?MatrixMarket", _PASS_AS_SOURCE),
    ("a GraphML file", ".graphml", None, "Give it as the source."),
    ("a GEXF file", ".gexf", None, _CONVERT_GRAPH),
    ("an RDF file", ".rdf .ttl .nt .nq .owl", rb"@prefix\s|<\w+://\S+> <\w+://\S+> .* \.\r?\n", _CONVERT),
    ("an XML or HTML file", ".xml .xgmml .html", rb"(?i)\s*<(\?xml|!doctype|html|graphml|gexf)\b", _CONVERT_GRAPH),
    ("a JSON file", ".json .jsonl .ndjson .cyjs", rb'\s*(\[\s*)?\{\s*"[^"]*"\s*:|\s*\[\s*\[', _CONVERT),
    ("a Graphviz DOT file", ".dot .gv", rb'\s*(strict\s+)?(di)?graph\s*("[^"]*"|\w*)\s*\{', _CONVERT_GRAPH),
    ("a GML file", ".gml", rb'\s*(Creator ".*"\s+)?graph\s+\[', "Name it *.gml and give it as the source."),
    ("a Pajek file", ".paj", rb"(?i)(%.*\n)*\s*\*(vertices|network)\s", _CONVERT_GRAPH),
    ("a DIMACS file", ".dimacs", rb"(c( .*)?\r?\n)*p [a-z]+ \d+ \d+\s", _CONVERT),
    ("a METIS file", ".metis", None, _CONVERT),
    ("a GDF file", ".gdf", rb"nodedef>", _CONVERT),
    ("a UCINET DL file", ".dl", rb"(?i)dl\s+n\s*=", _CONVERT),
    ("a LEDA file", ".leda", rb"(#.*\n)*LEDA\.GRAPH", _CONVERT_GRAPH),
    ("a Trivial Graph Format file", ".tgf", None, _CONVERT),
    ("a graph6 or sparse6 file", ".g6 .s6", rb">>(graph|sparse)6<<", _CONVERT_GRAPH),
    ("an adjacency list", ".adjlist", rb"#.*\n# GMT .*\n# ", _CONVERT_GRAPH),
]


def reject_other_format(path: Path) -> None:
    """Raise if the suffix or the first bytes of `path` are those of a known format other than delimited text."""
    suffix, head = get_content_suffix(path), read_head(path)
    matches = [row for row in _FORMATS if suffix in row[1].split()]
    matches += [row for row in _FORMATS if row[2] and re.match(row[2], head)]
    if matches:
        description, _, _, remedy = matches[0]
        raise PathGCNError(f"{path} is {description}, not a text table. {remedy}")
