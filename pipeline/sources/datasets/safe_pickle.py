"""Load Planetoid's pickles without running code from them."""

import collections
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from pathgcn.pipeline.sources.files import translate_read_errors


class _CsrFields:
    """Receives a pickled SciPy matrix's fields without running any of SciPy on them."""

    data: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray
    _shape: tuple[int, int]


def _create_numeric_dtype(name: str, *_: Any) -> np.dtype:
    if np.dtype(name).kind not in "biuf":
        raise pickle.UnpicklingError(f"it holds an array of {name}, not of numbers")
    return np.dtype(name, copy=True)


_ALLOWED_GLOBALS = {
    ("__builtin__", "list"): list,
    ("builtins", "list"): list,
    ("collections", "defaultdict"): collections.defaultdict,
    ("numpy", "dtype"): _create_numeric_dtype,
    ("numpy", "ndarray"): None,  # Only ever passed to `_reconstruct`.
    ("numpy", "_reconstruct"): lambda *_: np.empty(0),
    ("scipy", "csr_matrix"): _CsrFields,
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = module.split(".")[0], name
        if key not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, and pathgcn runs no code from a pickle")
        return _ALLOWED_GLOBALS[key]


def copy_sanitized_pickle(source: Path, target: Path) -> None:
    """Write the value of the untrusted pickle `source` to `target`, as an array or a dict of integer lists."""
    with translate_read_errors(source), open(source, "rb") as file:
        value = _RestrictedUnpickler(file, encoding="latin1").load()
        if isinstance(value, _CsrFields):
            matrix = sp.csr_matrix((value.data, value.indices, value.indptr), shape=value._shape)
            matrix.check_format()
            value = matrix.toarray()
        elif isinstance(value, dict):
            value = {int(node): list(map(int, neighbours)) for node, neighbours in value.items()}
        else:
            value = np.array(value, np.float32)
    target.write_bytes(pickle.dumps(value))
