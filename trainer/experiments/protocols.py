"""A view of a store whose splits follow an evaluation protocol."""

import numpy as np

from pathgcn.pipeline.store.reader import NONE, TEST, TRAIN, VALID, Store
from pathgcn.trainer.experiments.records import SplitProtocol

# The role that each protocol gives to the stored roles (NONE, TRAIN, VALID, TEST).
_ROLE_MAPS: dict[SplitProtocol, tuple[int, int, int, int]] = {
    "test": (NONE, TRAIN, VALID, TEST),
    "blind": (NONE, TRAIN, VALID, NONE),
    "held-out": (NONE, TRAIN, TRAIN, VALID),
}


class ProtocolStore(Store):
    def __init__(self, store: Store, protocol: SplitProtocol) -> None:
        super().__init__(store.directory, store.manifest)
        self._role_map = np.array(_ROLE_MAPS[protocol], np.int8)

    def get_labelled_counts(self, split: str, role: int) -> np.ndarray:
        counts = np.zeros(self.shard_count, np.int64)
        for stored_role in np.flatnonzero(self._role_map == role).tolist():
            counts += super().get_labelled_counts(split, stored_role)
        return counts

    def read_labels(self, index: int, split: str) -> tuple[np.ndarray, np.ndarray]:
        labels, stored_roles = super().read_labels(index, split)
        return labels, self._role_map[stored_roles]
