"""Exact inference on a graph too large for memory, one layer at a time, with each rank's rows in its own files.

A block acts on each node alone, so it runs on one shard at a time. A path convolution acts on each channel alone, so it
runs on one tile of channels at a time, which is narrow enough to be held for all the rank's nodes. Random reads thus go
only to memory, and the files are read and written in large pieces.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from pathgcn.nn import PathGCN
from pathgcn.nn.backends.registry import get_backend
from pathgcn.nn.sparse import StackedCSR
from pathgcn.pipeline.common.executors import create_progress_bar
from pathgcn.trainer.data.loader import Loader
from pathgcn.trainer.data.paths import AdjacencySource, WalkSource, index_rows
from pathgcn.trainer.data.prefetch import prefetch_map
from pathgcn.trainer.data.subgraph import split_into_ranges
from pathgcn.trainer.data.tensors import upload, upload_nested
from pathgcn.trainer.distributed.exchange import BoundaryExchange
from pathgcn.trainer.distributed.ownership import assign_shards, get_owned_nodes
from pathgcn.trainer.distributed.world import World
from pathgcn.trainer.inference.spilled_propagator import Block, SpilledPropagator, spill_blocks
from pathgcn.trainer.inference.workspace import ITEM_BYTES, ArrayFile, Workspace

SCRATCH_VERSION = 3  # Raise it when the arrays' meaning changes, so that no job resumes from older ones.

_MAX_PRUNED_FRACTION = 1 / 4  # With more of the rows, writing a second index takes longer than it saves.
_MAX_READERS = 3
_TILE_ALIGNMENTS = (16, 8, 1)  # In channels: a cache line, a vector, or whatever fits.

type RowSelector = Callable[[int], np.ndarray]  # The mask of a shard's rows that the result needs.


def split_channels(channels: int, max_width: int) -> list[slice]:
    """The fewest tiles of at most `max_width` channels, with aligned widths where possible."""
    if max_width >= channels:
        return [slice(0, channels)]
    alignment = next(alignment for alignment in _TILE_ALIGNMENTS if alignment <= max_width)
    width = max_width // alignment * alignment
    return [slice(start, min(start + width, channels)) for start in range(0, channels, width)]


class LayerwisePasses:
    """A `walk_set` replaces the exact operator. `tile_bytes` bounds the memory of a tile's buffers.

    A layer's input is stored as the one array from which `Block.begin` restores the rest.
    """

    def __init__(
        self, model: PathGCN, loader: Loader, world: World, workspace: Workspace, walk_set: int | None, tile_bytes: int
    ) -> None:
        self._model = model
        self._block = model.create_block()
        self._loader = loader
        self._store = loader.store
        self._world = world
        self._workspace = workspace
        self._walk_set = walk_set
        self._tile_bytes = tile_bytes
        self._hop_count = model.length - 1 if walk_set is None else 1
        self._bounds = assign_shards(self._store, world.size)
        self._nodes = get_owned_nodes(self._bounds, world.rank)
        self._shards = [shard for shard, _, _ in split_into_ranges(self._store, self._nodes)]
        starts = (self._store.bounds - self._nodes.start).tolist()
        self._block_rows = [slice(starts[shard], starts[shard + 1]) for shard in self._shards]

    def embed_shards(self, select_rows: RowSelector) -> Iterator[tuple[int, Tensor]]:
        """Yield (shard, embeddings of its selected rows) for this rank's shards that have any."""
        is_selected = np.concatenate([np.empty(0, bool), *map(select_rows, self._shards)])
        with self._world.synchronize_stop():
            tiles = self._run_layers(is_selected)
        last_layer = self._model.num_layers - 1
        blocks = {
            shard: rows for shard, rows in zip(self._shards, self._block_rows, strict=True) if is_selected[rows].any()
        }
        inputs = prefetch_map(functools.partial(self._read_convolved, last_layer, tiles), blocks.values())
        for (shard, rows), (mixed, state) in zip(blocks.items(), inputs, strict=True):
            selected = upload(np.flatnonzero(is_selected[rows]), self._world.device)
            output = self._advance(last_layer, mixed[selected], None if state is None else state[selected])
            yield shard, self._model.activate_output(output)

    def _run_layers(self, is_selected: np.ndarray) -> list[slice]:
        """Run up to the last layer's path convolution, and return the tiles in which its result is stored."""
        layer_count, first_layer = self._model.num_layers, self._restore_or_project_inputs()
        propagator = self._spill_index()
        tiles = self._choose_tiles(propagator.exchange)
        propagators = self._prune_hops(propagator, is_selected, layer_count * self._hop_count)
        like = torch.empty(0, tiles[0].stop, device=self._world.device)
        buffers = [get_backend(like.device).allocate_rows(len(self._nodes), like).view(-1) for _ in range(2)]
        with create_progress_bar("evaluate", layer_count * len(tiles), first_layer * len(tiles), "tile") as bar:
            for layer in range(first_layer, layer_count):
                self._write_tiles(layer, tiles)
                hop_propagators = propagators[(layer_count - 1 - layer) * self._hop_count :][: self._hop_count]
                for tile in tiles:
                    self.convolve_tile(layer, tile, hop_propagators, buffers)
                    bar.update()
                if layer + 1 < layer_count:
                    self._finish_layer(layer, tiles, is_complete=hop_propagators[0] is propagator)
        return tiles

    @staticmethod
    def _load_ahead[T, U](load: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
        """For passes that mostly read and decompress."""
        return prefetch_map(load, items, min(torch.get_num_threads(), _MAX_READERS))

    def _get_arrays(self, layer: int) -> tuple[ArrayFile, ArrayFile]:
        """The layer's input, and the array of its path convolution, which then receives the next layer's input."""
        return self._workspace.arrays[layer % 2], self._workspace.arrays[1 - layer % 2]

    def _restore_or_project_inputs(self) -> int:
        """The first layer to compute: the last one whose input every rank has from an earlier attempt, or 0."""
        workspace = self._workspace
        layers = {array.find_checkpoint() for array in workspace.arrays}
        if self._block.skip_weight and workspace.skip.find_checkpoint() is None:
            layers = set()
        common_layers = [layer for layer in set.intersection(*self._world.all_gather(layers)) if layer is not None]
        if common_layers:
            return max(common_layers)
        source, device = self._loader.features, self._world.device
        states = (
            self._model.project_input(source.convert_rows(upload_nested(rows, device)))
            for rows in self._load_ahead(source.read_shard, self._shards)
        )
        inputs = workspace.arrays[0]
        inputs.write_checkpoint(0, zip(self._block_rows, states, strict=True))
        if self._block.skip_weight:
            workspace.skip.write_checkpoint(0, ((rows, inputs.read(rows)) for rows in self._block_rows))
        return 0

    def _read_index(self, shard: int) -> StackedCSR:
        """On the host: the shard's rows, with a column for every node of the store."""
        store, model, walk_set = self._store, self._model, self._walk_set
        walk_count = self._loader.settings.walks
        source = AdjacencySource(store) if walk_set is None else WalkSource(store, walk_set, model.length, walk_count)
        return index_rows(source.read_shard(shard), store.node_count, int(store.bounds[shard]))

    def _spill_index(self) -> SpilledPropagator:
        world, exchange = self._world, None
        if world.size > 1:
            exchange = BoundaryExchange(world, self._bounds, self._load_ahead(self._read_index, self._shards))
        indexes = self._load_ahead(self._read_index, self._shards)
        blocks: Iterator[Block] = (
            exchange.split_index(index.to(world.device)) if exchange else [index] for index in indexes
        )
        spilled_blocks = spill_blocks(self._workspace.index_directory / "whole", blocks)
        world.raise_if_stopped()
        return SpilledPropagator(spilled_blocks, self._block_rows, self._walk_set is None, exchange, world.device)

    def _choose_tiles(self, exchange: BoundaryExchange | None) -> list[slice]:
        """The same on every rank."""
        exchanged_count = len(exchange.boundary_nodes) + exchange.count_sent_rows() if exchange else 0
        row_count = max(self._world.all_gather(2 * len(self._nodes) + exchanged_count))
        max_width = (self._tile_bytes - exchanged_count * ITEM_BYTES) // (row_count * ITEM_BYTES)
        return split_channels(self._loader.settings.channels, max(min(self._world.all_gather(max_width)), 1))

    def _prune_hops(
        self, propagator: SpilledPropagator, is_selected: np.ndarray, hop_count: int
    ) -> list[SpilledPropagator]:
        """The propagator of each hop of each layer, from the last. While few rows are needed, it omits the others."""
        max_row_count, pruned_count, is_computed = _MAX_PRUNED_FRACTION * self._store.node_count, 0, is_selected
        while pruned_count < hop_count and sum(self._world.all_gather(int(is_selected.sum()))) <= max_row_count:
            is_computed, is_selected = is_selected, propagator.find_sources(is_selected)
            pruned_count += 1
        if not pruned_count:
            return [propagator] * hop_count
        pruned = propagator.select_rows(is_computed, self._workspace.index_directory / "pruned")
        return [pruned] * pruned_count + [propagator] * (hop_count - pruned_count)

    def _write_tiles(self, layer: int, tiles: list[slice]) -> None:
        inputs, convolved = self._get_arrays(layer)
        for rows, state in zip(self._block_rows, prefetch_map(inputs.read, self._block_rows), strict=True):
            x = self._block.begin(state).x
            assert x is not None
            for tile in tiles:
                convolved.write(rows, x[:, tile], tile.start)

    def convolve_tile(
        self, layer: int, tile: slice, hop_propagators: list[SpilledPropagator], buffers: list[Tensor]
    ) -> None:
        """Replace a tile of the path convolution's input by its result."""
        array, kernel = self._get_arrays(layer)[1], self._block.kernels[layer][:, tile].contiguous()
        shape = len(self._nodes), kernel.shape[1]
        source, target = (buffer[: shape[0] * shape[1]].view(shape) for buffer in buffers)
        list(self._load_ahead(lambda rows: array.read_into(rows, source[rows], tile.start), self._block_rows))
        own_blocks = array.map_tile(self._block_rows, tile)
        for hop in reversed(range(self._hop_count)):
            self._world.raise_if_stopped()
            hop_propagators[hop].hop(hop, kernel, own_blocks, source, target)
            source, target = target, source
        for rows in self._block_rows:
            array.write(rows, source[rows], tile.start)

    def _read_convolved(self, layer: int, tiles: list[slice], rows: slice) -> tuple[Tensor, Tensor | None]:
        """The arguments `mixed` and `state` of `Block.advance`."""
        inputs, convolved = self._get_arrays(layer)
        mixed = convolved.read(rows, tiles)
        if self._block.skip_weight:
            mixed.add_(self._workspace.skip.read(rows), alpha=self._block.skip_weight)
        return mixed, inputs.read(rows) if self._block.has_residual_stream else None

    def _advance(self, layer: int, mixed: Tensor, state: Tensor | None) -> Tensor:
        """The state after `layer`."""
        output = self._block.select_layers(layer, layer + 1).advance(0, mixed, state).state
        assert output is not None
        return output

    def _finish_layer(self, layer: int, tiles: list[slice], is_complete: bool) -> None:
        """Only an input with all its rows serves a later attempt, which may select other rows."""
        inputs = prefetch_map(functools.partial(self._read_convolved, layer, tiles), self._block_rows)
        states = zip(self._block_rows, itertools.starmap(functools.partial(self._advance, layer), inputs), strict=True)
        self._get_arrays(layer)[1].write_checkpoint(layer + 1 if is_complete else None, states)
        self._world.raise_if_stopped()  # No rank overwrites this layer's input before all have recorded the next one.
