import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from pathgcn.nn import sample_paths
from pathgcn.pipeline.graph.csr import Adjacency, build_adjacency, select_rows
from pathgcn.pipeline.graph.walks import sample_walks


def create_random_graph(nodes, edges, seed):
    source, target = np.random.default_rng(seed).integers(nodes, size=(2, edges))
    return source, target, build_adjacency(source, target, nodes)


@given(st.integers(1, 40), st.integers(0, 120), st.integers(1, 7), st.integers(1, 20), st.integers(0, 2**63 - 1))
def test_walks_step_to_sources_or_repeat_a_node_without_sources(nodes, edges, length, count, seed):
    source, target, adjacency = create_random_graph(nodes, edges, seed)
    walks = sample_walks(adjacency, length, count, seed)
    allowed = set(zip(target, source, strict=True)) | {(node, node) for node in set(range(nodes)) - set(target)}
    assert (walks[:, 0] == np.arange(nodes)[:, None]).all()
    assert set(zip(walks[:, :-1].ravel(), walks[:, 1:].ravel(), strict=True)) <= allowed


def test_a_walk_depends_only_on_seed_set_node_and_number():
    adjacency = create_random_graph(5000, 30000, 0)[2]
    reference = sample_walks(adjacency, 6, 9, seed=3, walk_set=1, threads=3)
    assert (sample_walks(adjacency, 4, 5, 3, 1, range(700, 900)) == reference[700:900, :4, :5]).all()
    for seed, walk_set in ((4, 1), (3, 2), (1, 3)):
        assert (sample_walks(adjacency, 6, 9, seed, walk_set)[:, 1:] != reference[:, 1:]).mean() > 0.5


@pytest.mark.parametrize("weights", [None, np.array([1, 2, 3, 4, 10], np.float32)])
def test_each_path_number_is_an_unbiased_walk(weights):
    copies, probabilities = 4000, np.ones(5) if weights is None else weights.astype(float)
    target = np.repeat(np.arange(5 * copies), 5)  # Disjoint complete graphs of five nodes.
    source = target // 5 * 5 + np.tile(np.arange(5), 5 * copies)
    walks = (
        sample_walks(
            build_adjacency(source, target, 5 * copies, None if weights is None else weights[source % 5]), 4, 3, 0
        )
        % 5
    )
    expected = np.einsum("i,j,k->ijk", probabilities, probabilities, probabilities).ravel()
    for path in range(3):
        counts = np.bincount(walks[:, 1:, path] @ [25, 5, 1], minlength=125)
        assert chisquare(counts, expected / expected.sum() * counts.sum()).pvalue > 1e-3


@given(st.integers(1, 30), st.integers(1, 70))
def test_first_steps_are_stratified(degree, count):
    star = build_adjacency(np.arange(1, degree + 1), np.zeros(degree, np.int64), degree + 1)
    visits = np.bincount(sample_walks(star, 2, count, 0)[0, 1], minlength=degree + 1)[1:]
    assert visits.max() - visits.min() <= 1


def test_self_loops_duplicates_directions_and_isolated_nodes():
    edges = torch.tensor([[0, 1, 1, 2], [0, 0, 0, 0]])
    nodes = sample_paths(edges, 4, length=2, count=8, seed=0).nodes
    assert nodes[0, 1].bincount().tolist() == [2, 4, 2]
    assert (nodes[1:] == torch.arange(1, 4)[:, None, None]).all()


def test_offsets_exceed_32_bits(tmp_path):
    """The file is sparse, so its 8 GiB take no disk or memory."""
    offset = 2**31 + 10
    indices = np.memmap(tmp_path / "indices", np.int32, "w+", shape=offset + 3)
    indices[offset:] = 2, 2, 1
    indptr = np.array([0, offset, offset + 2, offset + 3])
    walks = sample_walks(Adjacency(indptr, np.asarray(indices)), 4, 2, 0, starts=range(1, 3))
    assert walks[:, :, 0].tolist() == [[1, 2, 1, 2], [2, 1, 2, 1]]
    assert select_rows(indptr, np.array([2, 1]))[1].tolist() == [offset + 2, offset, offset + 1]


@pytest.mark.parametrize("edges", [[[0], [5]], [[-1], [0]], [[0.0], [1.0]], [0, 1]])
def test_rejects_invalid_edge_index(edges):
    with pytest.raises(ValueError, match="edge_index"):
        sample_paths(torch.tensor(edges), 3)
