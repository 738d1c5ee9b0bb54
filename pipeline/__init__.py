"""From a source to a sharded store: `preprocess` writes one and `Store.open` reads it."""

from typing import TYPE_CHECKING, Any

from pathgcn.pipeline.common.errors import PathGCNError

if TYPE_CHECKING:
    from pathgcn.pipeline.stages.job import preprocess
    from pathgcn.pipeline.store.reader import Store

__all__ = ["PathGCNError", "Store", "preprocess"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line can read the settings without NumPy, Numba or Zarr."""
    if name == "Store":
        from pathgcn.pipeline.store.reader import Store

        return Store
    if name == "preprocess":
        from pathgcn.pipeline.stages.job import preprocess

        return preprocess
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
