"""Training steps on a GPU beside PyG's GCNII and GIN, which use none of pathgcn's kernels."""

import itertools
import math

import torch
from generated_graphs import generate_labelled_graphs
from speed_operator import Product
from speed_steps import STEP_SETTINGS, create_epoch
from timing import capture_cuda_graph, measure_milliseconds, print_heading, print_row
from torch.nn.functional import cross_entropy
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCN2Conv
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from pathgcn.pipeline import Store, preprocess
from pathgcn.pipeline.store.reader import TRAIN
from pathgcn.trainer.commands.run_setup import create_loader_and_executor
from pathgcn.trainer.config import Compute, TrainSettings
from pathgcn.trainer.data.encoding import fit_encoding
from pathgcn.trainer.data.schedule import Schedule
from pathgcn.trainer.distributed.world import World, get_gpu_bytes
from pathgcn.trainer.experiments.pyg_data import load_whole_graph, split_graphs
from pathgcn.trainer.experiments.pyg_models import GCNII, GIN, ModelSettings
from pathgcn.trainer.memory import MemoryPlan
from pathgcn.trainer.resolve import resolve_settings

# Nodes, mean degree, layers and channels. The graphs have the sizes of Cora, PubMed, GitHub and Physics.
SHAPES = [(2708, 4, 16, 64), (2708, 4, 64, 64), (19717, 4.5, 8, 256), (37700, 15, 8, 128), (34493, 14, 4, 100)]
MAX_COMPILED_LAYERS = 8  # Compiling a deeper peer takes minutes.


def create_pathgcn_epoch(store, **given):
    """Each call is the next epoch of the trainer's schedule, loader and steps. It has run a few, to capture them."""
    world, host_bytes = (
        World(device=torch.device("cuda", 0), gpu_bytes=get_gpu_bytes(torch.device("cuda", 0))),
        Compute().memory_bytes,
    )
    settings = resolve_settings(TrainSettings(**given), store, world, host_bytes)
    plan, schedule, epochs = (
        MemoryPlan(store, settings, world, host_bytes),
        Schedule(store, settings),
        itertools.count(),
    )
    loader, executor = create_loader_and_executor(plan, fit_encoding(store, settings), plan.get_cache_limits(), False)
    loader.prepare_landmarks(world)

    def run_epoch():
        for batch in loader.load_batches(spec for (spec,) in schedule.list_steps(next(epochs))):
            executor.clear_gradients()
            executor.accumulate_gradients(batch, 0, batch.labelled_count, is_last=True)
            loss = executor.apply_update(0.001, 0.1)
        assert math.isfinite(loss.item())

    for _ in range(4):
        run_epoch()
    return run_epoch


class PretransposedGCN2Conv(GCN2Conv):
    """Given the transposed CSR, the backward pass does not build it, and a CUDA graph can capture the layer."""

    def propagate(self, edge_index, x, edge_weight):
        return Product.apply(x, edge_index, edge_weight)


def create_gcnii_step(data, layers, channels, form, dtype, is_compiled=False):
    model = GCNII(data.x.shape[1], 8, ModelSettings(layers=layers, channels=channels, dropout=0.5))
    edges, weights = gcn_norm(data.edge_index, None, len(data.x))
    graph = edges, weights.to(dtype)
    if form == "CSR":
        matrix = torch.sparse_coo_tensor(edges.flip(0), weights.to(dtype), (len(data.x),) * 2)
        graph = matrix.to_sparse_csr(), matrix.t().to_sparse_csr()
        convs = (PretransposedGCN2Conv(channels, 0.1, 0.5, layer + 1, normalize=False) for layer in range(layers))
        model.convs = torch.nn.ModuleList(convs)
    model, x, labels = model.to("cuda", dtype), data.x.to(dtype), torch.where(data.roles == TRAIN, data.y, -100)
    forward = torch.compile(model, dynamic=False) if is_compiled else model
    return create_epoch(model, lambda _: cross_entropy(forward(x, *graph).float(), labels), capturable=True)


def measure_gcnii(data, layers, channels, may_compile):
    """The milliseconds of the fastest eager form, and those and the name of the fastest of all forms."""
    eager_times, times = [], []
    variants = list(itertools.product(("edges", "CSR"), (torch.float32, torch.bfloat16), [False]))
    if may_compile and layers <= MAX_COMPILED_LAYERS:
        variants.append(("edges", torch.bfloat16, True))
    for form, dtype, is_compiled in variants:
        step = create_gcnii_step(data, layers, channels, form, dtype, is_compiled)
        name = f"{form}, {str(dtype).removeprefix('torch.')}{', compiled' * is_compiled}"
        times.append((measure_milliseconds(step)[0], name))
        if not is_compiled:
            eager_times.append(times[-1][0])
        if replay := capture_cuda_graph(step):
            times.append((measure_milliseconds(replay)[0], f"{name}, replayed"))
    return min(eager_times), *min(times)


def benchmark_steps(args):
    columns = "Stored", "Fresh", "Eager GCNII", "Fastest GCNII", "Its form", "x eager", "x fastest"
    print_heading(
        "Training step, ms; the ratios are for the slower of stored and fresh", "Nodes, layers x channels", *columns
    )
    for node_count, degree, layers, channels in SHAPES:
        path = args.directory / f"steps-{node_count}"
        preprocess(f"synthetic:nodes={node_count},degree={degree},features=128,classes=8", path, walks=5, walk_sets=2)
        store, given = Store.open(path), STEP_SETTINGS | {"layers": layers, "channels": channels}
        own_times = [
            measure_milliseconds(create_pathgcn_epoch(store, **given, paths=paths))[0] for paths in ("stored", "fresh")
        ]
        data = load_whole_graph(store, store.splits[0]).cuda()
        data.x = data.x.to_dense()
        eager_time, fastest_time, form = measure_gcnii(data, layers, channels, not args.no_compile)
        ratios = eager_time / max(own_times), fastest_time / max(own_times)
        print_row(f"{node_count}, {layers} x {channels}", *own_times, eager_time, fastest_time, form, *ratios)


def benchmark_graph_epoch(args):
    columns = "Stored", "Fresh", "Exact", "GIN", "x (stored)"
    print_heading("Graph classification, ms for an epoch of 4 x 64", "Data", *columns)
    preprocess(generate_labelled_graphs(4110, 30, 37), args.directory / "graphs", walk_sets=2)
    store = Store.open(args.directory / "graphs")
    own_times = [
        measure_milliseconds(create_pathgcn_epoch(store, paths=paths), 2)[0] for paths in ("stored", "fresh", "exact")
    ]
    data = load_whole_graph(store, store.splits[0])
    loader = DataLoader(list(itertools.compress(split_graphs(store, data), data.roles == TRAIN)), 64, True)
    model = GIN(data.x.shape[1], 2, ModelSettings(layers=4, channels=64, dropout=0.5)).cuda()
    peer_time = measure_milliseconds(
        create_epoch(model, lambda batch: cross_entropy(model(batch.cuda()), batch.y), loader)
    )[0]
    print_row("4,110 graphs of NCI1's size", *own_times, peer_time, peer_time / own_times[0])
