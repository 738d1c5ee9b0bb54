"""Import PyTorch Geometric without a deprecation warning that users cannot act on."""

import warnings
from typing import Any


def import_pyg() -> Any:
    """Return the `torch_geometric` module, whose import calls the deprecated `torch.jit.script`."""
    # Imported first, because leaving `catch_warnings` would drop the filters that torch installs.
    import torch  # noqa: F401

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"`torch\.jit\.script` is ", FutureWarning)
        import torch_geometric

    return torch_geometric
