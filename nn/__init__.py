"""Path convolutions for PyTorch and PyTorch Geometric."""

from typing import TYPE_CHECKING, Any

from pathgcn.nn.model import PathGCN
from pathgcn.nn.operator import path_conv
from pathgcn.nn.paths import Paths, Transition, sample_paths, transition

if TYPE_CHECKING:
    from pathgcn.nn.conv import PathConv

__all__ = ["PathConv", "PathGCN", "Paths", "Transition", "path_conv", "sample_paths", "transition"]


def __getattr__(name: str) -> Any:
    """`PathConv` is imported on first use, because it alone imports PyG, which takes seconds."""
    if name != "PathConv":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pathgcn.nn.conv import PathConv

    return PathConv
