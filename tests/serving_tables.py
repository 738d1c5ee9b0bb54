"""Raw tables with every kind of column, and the comparison of two tables of predictions."""

import numpy as np
import pandas as pd
import pyarrow as pa

WORDS = ["late", "refund", "happy", "broken", "fast", "parcel", "thanks", "again", "never", "order"]


def blank_cells(values, share, rng):
    return pd.Series(values).mask(rng.random(len(values)) < share)


def create_tables(node_count=240, seed=0, graph_size=None):
    """Edges and nodes. With `graph_size`, the column `ring` divides them into graphs whose ids restart."""
    rng, edge_count = np.random.default_rng(seed), 4 * node_count

    def create_dates(count, pattern):
        return (pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(500 * 24, size=count), "h")).strftime(pattern)

    ids = np.array([f"u{n}" if n % 3 else str(n) for n in range(node_count)])
    nodes = pd.DataFrame(
        {
            "Account_ID": ids,
            "income": blank_cells(rng.lognormal(8, 1.5, node_count).round(2), 0.2, rng),
            "branch": blank_cells(
                rng.choice(["007", "12", "15", "north", "south", "east", "west"], node_count), 0.1, rng
            ),
            "joined": blank_cells(create_dates(node_count, "%m/%d/%Y"), 0.1, rng),
            "seen": create_dates(node_count, "%Y-%m-%d %H:%M:%S"),
            "active": blank_cells(rng.choice(["Y", "N"], node_count), 0.1, rng),
            "note": [" ".join(rng.choice(WORDS, rng.integers(1, 9))) for _ in range(node_count)],
            "tags": [str(rng.choice(WORDS[:4], rng.integers(3), replace=False).tolist()) for _ in range(node_count)],
            "profile": [str(row) for row in rng.normal(size=(node_count, 3)).round(2).tolist()],
        }
    )
    source = rng.integers(node_count, size=edge_count)
    block_size = graph_size or 12
    target = source // block_size * block_size + rng.integers(block_size, size=edge_count)
    if graph_size:
        ids = np.arange(node_count) % graph_size
        nodes = nodes.assign(Account_ID=ids, ring=[f"r{n // graph_size}" for n in range(node_count)])
    edges = pd.DataFrame(
        {
            "payer": ids[source],
            "payee": ids[target],
            "weight": rng.integers(4, size=edge_count) / 2,
            "amount": blank_cells(rng.lognormal(3, 1, edge_count).round(2), 0.1, rng),
            "channel": blank_cells(rng.choice(["web", "card", "atm", "5"], edge_count), 0.1, rng),
            "shop_id": rng.integers(40, size=edge_count),
            "paid": create_dates(edge_count, "%m/%d/%Y"),
        }
    )
    if graph_size:
        edges["ring"] = nodes["ring"].to_numpy()[source]
    return edges, nodes


def select_subgraph(edges, nodes, is_kept):
    nodes = nodes[is_kept]
    return edges[edges["payer"].isin(nodes["Account_ID"]) & edges["payee"].isin(nodes["Account_ID"])], nodes


def write_tables(directory, edges, nodes=None):
    """As CSV files. Returns the keywords of `predict`."""
    directory.mkdir(exist_ok=True)
    edges.to_csv(directory / "edges.csv", index=False)
    if nodes is None:
        return {"source": directory / "edges.csv"}
    nodes.to_csv(directory / "nodes.csv", index=False)
    return {"source": directory / "edges.csv", "nodes": directory / "nodes.csv"}


def assert_same_predictions(actual, expected):
    assert actual.schema.remove_metadata() == expected.schema.remove_metadata()
    for name in expected.column_names:
        data_type = expected[name].type
        if pa.types.is_floating(data_type) or pa.types.is_fixed_size_list(data_type):
            np.testing.assert_allclose(actual[name].to_pylist(), expected[name].to_pylist(), rtol=1e-5, atol=1e-5)
        else:
            assert actual[name].to_pylist() == expected[name].to_pylist(), name
