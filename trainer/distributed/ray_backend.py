"""Ray Train's torch backend, on the network interface of each worker's Ray node. Importing this module imports Ray."""

from typing import Any

import ray
from ray.train.torch import TorchConfig

from pathgcn.trainer.distributed.network import select_interface


def _select_node_interface() -> None:
    select_interface(ray.util.get_node_ip_address())


class _NodeInterfaceBackend(TorchConfig().backend_cls):  # type: ignore[misc]
    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
        worker_group.execute(_select_node_interface)
        super().on_start(worker_group, backend_config)  # Creates the process group.


class NodeInterfaceConfig(TorchConfig):
    @property
    def backend_cls(self) -> type:
        return _NodeInterfaceBackend
