"""The settings of `preprocess`, its limits, and the defaults that follow from the data."""

from dataclasses import dataclass
from typing import ClassVar

from pathgcn.pipeline.common.options import Options, define_option

MAX_LENGTH = 64
MAX_COUNT = 1024
MAX_NODES = 2**31 - 1
MAX_CLASSES = 10_000
MAX_CATEGORIES = 10_000
MAX_FEATURES = 2**22
MAX_EDGE_COLUMNS = 128
MAX_ID_BYTES = 1024
MAX_SHARDS = 2**17

_FULLY_SUPERVISED = ("cora", "citeseer", "pubmed", "chameleon", "cornell", "texas", "wisconsin")
PRESETS = (
    "cora",
    "citeseer",
    "pubmed",
    "ppi",
    "mutag",
    "ptc",
    "proteins",
    "nci1",
    "minesweeper",
    "squirrel",
    "photo",
    *(f"{name}-full" for name in _FULLY_SUPERVISED),
)
# (length, count) for the data sets whose presets need more than the default.
_DATASET_WALKS = {"pubmed": (7, 10)}


@dataclass(frozen=True)
class PreprocessSettings(Options):
    HEADINGS: ClassVar = {
        "preset": "Walks and shards", "nodes": "Node table and labels", "categorical": "Features",
        "source_column": "Edge table", "inductive": "Splits",
    }  # fmt: skip

    preset: str | None = define_option(None, "Sample the walks that this training preset needs.", PRESETS)
    walk_length: int | None = define_option(None, "Nodes in a walk, k. Default: 5.", low=2, high=MAX_LENGTH)
    walks: int | None = define_option(
        None, "Walks from each node, p. Default: from the degrees and the size.", low=1, high=MAX_COUNT
    )
    walk_sets: int | None = define_option(
        None, "Independent sets of walks. Raise it later to add sets. Default: from the size.", low=1, high=1024
    )
    shard_nodes: int | None = define_option(None, "Nodes in a shard. Default: from --memory.", low=1, high=MAX_NODES)
    partitioner: str = define_option(
        "auto", "'auto' takes METIS where the graph fits.", ("auto", "metis", "out-of-core")
    )
    seed: int = define_option(0, "Seeds the partition, the walks and generated splits.", high=2**63 - 1)
    nodes: str | None = define_option(
        None, "Node table or directory of its parts: ids, labels, splits, features.", path=True
    )
    id: str | None = define_option(None, "The node table's id column.")
    node_header: bool | None = define_option(
        None, "Whether a text node table starts with column names. Default: inferred."
    )
    label: str | None = define_option(None, "The label column, several separated by commas, or 'none'.")
    missing_label: str | None = define_option(
        None, "Values that mean no label, separated by commas; '' for no such value. Default: -1, NA, ? and the like."
    )
    task: str | None = define_option(
        None, "What the labels are. Default: inferred from their values.", ("multiclass", "multilabel", "regression")
    )
    split_column: str | None = define_option(None, "Columns that say train, valid or test, separated by commas.")
    time_column: str | None = define_option(
        None, "Split by this column of the node table: the oldest rows train and the newest test."
    )
    graph_column: str | None = define_option(None, "The column that says which of many graphs a node or edge is in.")
    label_level: str | None = define_option(
        None, "With --graph-column, what a label belongs to. Default: inferred.", ("node", "graph")
    )
    categorical: str | None = define_option(None, "Columns to treat as categories even if they hold numbers.")
    numeric: str | None = define_option(
        None, "Columns to keep as numeric features, even if they count rows or copy the label."
    )
    vector: str | None = define_option(None, "Columns whose cells are several numbers, such as 1,0.")
    text: str | None = define_option(None, "Columns to read as free text, even if their cells are short or repeat.")
    date: str | None = define_option(None, "Columns to read as dates, even if they hold numbers such as 20250131.")
    date_order: str | None = define_option(
        None, "The order of day, month and year in dates such as 01/02/2025. Default: inferred.", ("dmy", "mdy", "ymd")
    )
    ignore: str | None = define_option(None, "Columns to leave out of the features.")
    features: str | None = define_option(
        None, "Features as .npy, sparse .npz, a JSON map from id to indices, or a table in long form.", path=True
    )
    feature_rows: str | None = define_option(
        None, "Whether row i of --features is the node with id i or the table's row i.", ("id", "table")
    )
    float16: bool = define_option(False, "Store dense features in half precision.")
    source_column: str | None = define_option(None, "The edge table's source column, by name or by number from 1.")
    target_column: str | None = define_option(None, "The edge table's target column.")
    weight_column: str | None = define_option(
        None, "The edge table's weight column, or 'none'. Default: one named weight."
    )
    edge_features: bool | None = define_option(
        None, "Whether each node gets aggregates of its edges' other columns as features. Default: it does."
    )
    unknown_nodes: str | None = define_option(
        None,
        "For an edge that names an id outside the nodes. Default: error, or add if the node table has only labels.",
        ("error", "add", "drop"),
    )
    header: bool | None = define_option(None, "Whether a text edge table starts with column names. Default: inferred.")
    comments: bool | None = define_option(None, "Whether rows that start with # or % are comments. Default: inferred.")
    edge_layout: str | None = define_option(
        None,
        "An edge in each row, an edge in each column, or an adjacency matrix. Default: inferred.",
        ("list", "transposed", "matrix"),
    )
    bipartite: bool | None = define_option(
        None, "Whether sources and targets are separate id spaces, which must then share no id. Default: inferred."
    )
    directed: bool = define_option(False, "Keep edge directions: information flows from source to target.")
    inductive: bool = define_option(False, "Train on the subgraph of the default split's training nodes alone.")
    folds: int | None = define_option(
        None, "Add the splits fold-0, fold-1, ... Default: 10 for graph tasks.", low=2, high=100
    )
    stratify: bool = define_option(
        False, "Balance generated splits by class. A node's role then depends on the other nodes and their labels."
    )

    def __post_init__(self) -> None:
        if type(self.missing_label) in (int, float):
            object.__setattr__(self, "missing_label", str(self.missing_label))
        super().__post_init__()


def compute_default_shard_nodes(memory: int) -> int:
    """Small enough that a batch of a mid-sized model mixes many shards."""
    return min(1 << (max(memory // 196_608, 2048).bit_length() - 1), 1 << 18)


def resolve_walks(settings: PreprocessSettings, dataset: str, nodes: int, arcs: int) -> dict[str, int]:
    """Enough walks to cover most nodes' neighbours, and fewer walks and sets as the graph grows."""
    length, count = _DATASET_WALKS.get((settings.preset or dataset).removesuffix("-full"), (5, 0))
    length = settings.walk_length or length
    if not count:
        count = min(max(1 << (2 * arcs // nodes).bit_length(), 8), 64)
        while count > 5 and nodes * count > 2**25:
            count = max(count // 2, 5)
    count = settings.walks or count
    min_sets = 2 if nodes <= 2**21 else 1
    sets = min(max(2**26 // (nodes * (length - 1) * count), min_sets), 16)
    return {"walk_length": length, "walks": count, "walk_sets": settings.walk_sets or sets}
