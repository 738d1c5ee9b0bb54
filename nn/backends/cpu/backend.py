"""The backend for CPU tensors."""

from pathgcn.nn.backends.cpu import dropout, gather, indexing, norm, threads


class CpuBackend:
    allocate_rows = staticmethod(threads.allocate_rows)
    group_edges = staticmethod(indexing.group_edges)
    sample_walks = staticmethod(indexing.sample_walks)
    index_walks = staticmethod(indexing.index_walks)
    index_transition = staticmethod(indexing.index_transition)
    relabel_nodes = staticmethod(indexing.relabel_nodes)
    transpose = staticmethod(indexing.transpose)
    schedule_rows = staticmethod(gather.schedule_rows)
    apply_dropout = staticmethod(dropout.apply_dropout)
    add_and_normalize = staticmethod(norm.add_and_normalize)
    add_and_normalize_backward = staticmethod(norm.add_and_normalize_backward)
    gather_backward = staticmethod(gather.gather_backward)
    gather = staticmethod(gather.gather)
