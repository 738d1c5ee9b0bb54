"""Training steps and their memory, beside PyG's models and a literal pathGCN. As a program, it measures one model."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import psutil
import torch
from speed_operator import build_literal_form, generate_edges
from timing import measure_milliseconds, print_heading, print_row
from torch.nn.functional import cross_entropy
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from pathgcn.nn import PathConv
from pathgcn.pipeline import Store, preprocess
from pathgcn.pipeline.store.reader import TRAIN
from pathgcn.trainer.config import TrainSettings
from pathgcn.trainer.data.cache import CacheLimits
from pathgcn.trainer.data.encoding import fit_encoding
from pathgcn.trainer.data.loader import Loader
from pathgcn.trainer.data.schedule import Schedule
from pathgcn.trainer.distributed.world import World, get_gpu_bytes
from pathgcn.trainer.experiments.pyg_data import load_whole_graph, normalize_adjacency, split_graphs
from pathgcn.trainer.experiments.pyg_models import GCNII, GIN, ModelSettings
from pathgcn.trainer.model import build_model
from pathgcn.trainer.objective import Objective
from pathgcn.trainer.resolve import resolve_settings
from pathgcn.trainer.runtime import set_allocator_variables

SOURCES = {"Cora": "planetoid/Cora", "PubMed": "planetoid/PubMed", "GitHub": "tables/github"}
SOURCES |= {"Physics": "npz/coauthor_phy.npz", "MUTAG": "tu/MUTAG", "NCI1": "tu/NCI1"}
STEPS = [("Cora", 16, 64), ("Cora", 64, 64), ("PubMed", 8, 256), ("GitHub", 8, 128), ("Physics", 4, 100)]
STEP_SETTINGS = {
    "block": "initial",
    "walk_length": 5,
    "walks": 5,
    "dropout": 0.5,
    "consistency": 0.0,
    "node_dropout": 0.0,
}


def prepare_store(args, name):
    preprocess(args.data / SOURCES[name], args.directory / name, walk_sets=2, edge_features=False)
    return Store.open(args.directory / name)


def create_epoch(model, compute_loss, batches=(None,), capturable=False):
    """A call is a forward pass, a backward pass and a fused Adam update on each batch."""
    optimizer = torch.optim.Adam(model.parameters(), 0.001, fused=True, capturable=capturable)

    def run():
        for batch in batches:
            optimizer.zero_grad()
            compute_loss(batch).backward()
            optimizer.step()

    return run


def create_pathgcn_epoch(store, device, recompute=False, **given):
    """An epoch with the trainer's loader, model and loss, and its precision. Batches are not prefetched."""
    settings = resolve_settings(
        TrainSettings(**given),
        store,
        World(device=torch.device(device), gpu_bytes=get_gpu_bytes(torch.device(device))),
        16 << 30,
    )
    encoding = fit_encoding(store, settings)
    loader = Loader(store, encoding, settings, CacheLimits(1 << 30, torch.device(device), 1 << 30))
    model = build_model(settings, encoding, training=True, recompute=recompute).to(device)
    objective, steps = Objective(model, loader.task, settings.consistency), Schedule(store, settings).list_steps(0)
    epoch = create_epoch(model, lambda specs: objective(loader.load_batch(specs[0]), 0), steps)
    return epoch, settings.precision


def create_gcnii_step(store, device, layers, channels, form="CSR", half=False):
    data = load_whole_graph(store, store.splits[0]).to(device)
    settings = ModelSettings(layers=layers, channels=channels, dropout=0.5)
    model, rows = GCNII(data.x.shape[1], len(store.classes), settings).to(device), data.roles == TRAIN
    graph = (
        [normalize_adjacency(data.edge_index, store.node_count)]
        if form == "CSR"
        else gcn_norm(data.edge_index, None, store.node_count)
    )
    if half:  # The sparse input product stays in float32.
        model.convs.bfloat16(), model.linears[1].bfloat16()
        model.linears[0].register_forward_hook(lambda *call: call[2].bfloat16())
        graph = [part.bfloat16() if part.is_floating_point() else part for part in graph]
    if form == "literal":
        walks = [torch.from_numpy(store.read_walks(shard, 0)[:, :5, :5]) for shard in range(store.shard_count)]
        model.convs = torch.nn.ModuleList(LiteralConv(channels) for _ in range(layers)).to(device)
        graph = [build_literal_form(torch.cat(walks).to(device))]
    return create_epoch(model, lambda _: cross_entropy(model(data.x, *graph)[rows], data.y[rows]))


class LiteralConv(torch.nn.Module):
    """GCNII's layer with the path convolution, as a plain gather, in place of its propagation."""

    def __init__(self, channels):
        super().__init__()
        self.s = torch.nn.Parameter(torch.full((channels, 5), 0.2))
        self.linear = torch.nn.Linear(channels, channels, bias=False)

    def forward(self, x, first, convolve):
        mixed = torch.lerp(convolve(x, self.s), first, 0.1)
        return torch.lerp(mixed, self.linear(mixed), 0.1)


def benchmark_steps(args):
    columns = "Paths", "float32", "bfloat16", "Default", "GCNII float32", "GCNII bfloat16", "Literal"
    print_heading("Training step, ms", "Graph, layers x channels", *columns, "x best GCNII", "x literal", "GFLOP/s")
    for name, layers, channels in STEPS:
        store, shape = prepare_store(args, name), {"layers": layers, "channels": channels}
        forms = ("CSR", False), ("edges", False), ("edges", True)  # torch has no CSR product in bfloat16.
        peers = [
            measure_milliseconds(create_gcnii_step(store, args.device, layers, channels, *form), min_calls=2)[0]
            for form in forms
        ]
        peer_time = min(peers[:2]), peers[2]
        literal_time = measure_milliseconds(
            create_gcnii_step(store, args.device, layers, channels, "literal"), min_calls=1
        )[0]
        for paths in ("stored", "fresh"):
            given = STEP_SETTINGS | shape | {"paths": paths}
            own_time = {
                kind: measure_milliseconds(create_pathgcn_epoch(store, args.device, precision=kind, **given)[0])[0]
                for kind in ("float32", "bfloat16")
            }
            time = own_time[default := create_pathgcn_epoch(store, args.device, **given)[1]]
            rate = 6 * store.node_count * layers * channels**2 / time / 1e6
            times = *own_time.values(), default, *peer_time, literal_time
            print_row(f"{name}, {layers} x {channels}", paths, *times, min(peer_time) / time, literal_time / time, rate)


def benchmark_layer(args):
    columns = "`PathConv`", "`GCNConv`", "x"
    print_heading("One layer from an edge list, forward plus backward, ms", "Nodes, mean degree, channels", *columns)
    for n, degree, c in ((200, 4, 32), (3000, 4, 64), (20000, 5, 100), (200_000, 20, 64)):
        edges, x = (
            generate_edges(n, degree, True).to(args.device),
            torch.randn(n, c, device=args.device).requires_grad_(),
        )
        convs = [conv.to(args.device) for conv in (PathConv(c, c), GCNConv(c, c))]
        own_time, peer_time = (
            measure_milliseconds(lambda conv=conv, x=x, edges=edges: conv(x, edges).sum().backward())[0]
            for conv in convs
        )
        print_row(f"{n}, {degree}, {c}", own_time, peer_time, peer_time / own_time)


def benchmark_graph_epochs(args):
    print_heading(
        "Graph classification, ms for an epoch of 4 x 64", "Data", "Stored", "Fresh", "Exact", "GIN", "x (stored)"
    )
    for name in ("MUTAG", "NCI1"):
        store = prepare_store(args, name)
        own_time = [
            measure_milliseconds(create_pathgcn_epoch(store, args.device, paths=paths)[0])[0]
            for paths in ("stored", "fresh", "exact")
        ]
        data = load_whole_graph(store, store.splits[0])
        loader = DataLoader(list(itertools.compress(split_graphs(store, data), data.roles == TRAIN)), 64, True)
        model = GIN(data.x.shape[1], 2, ModelSettings(layers=4, channels=64, dropout=0.5)).to(args.device)
        peer_time = measure_milliseconds(
            create_epoch(model, lambda b, net=model: cross_entropy(net(b.to(args.device)), b.y), loader)
        )[0]
        print_row(name, *own_time, peer_time, peer_time / own_time[0])


def benchmark_memory(args):
    columns = "pathgcn", "With `--recompute`", "GCNII", "Share of GCNII's"
    print_heading("Peak memory that a float32 step adds, MiB", "Graph, layers x channels", *columns)
    for name, channels in (("Cora", 256), ("PubMed", 64)):
        command = [sys.executable, __file__, str(prepare_store(args, name).directory), args.device, str(channels)]
        peaks = [json.loads(subprocess.check_output([*command, kind])) for kind in ("plain", "recompute", "GCNII")]
        print_row(f"{name}, 64 x {channels}", *peaks, peaks[0] / peaks[2])


def print_peak_memory(location, device, channels, kind):
    def create_step(layers):
        if kind == "GCNII":
            return create_gcnii_step(Store.open(location), device, layers, int(channels))
        shape = {"layers": layers, "channels": int(channels), "precision": "float32"}
        return create_pathgcn_epoch(Store.open(location), device, kind == "recompute", **STEP_SETTINGS, **shape)[0]

    create_step(1)()  # Loads the kernels.
    step, before = create_step(64), psutil.Process().memory_info().rss
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    step()
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 - before
    print((peak if device == "cpu" else torch.cuda.max_memory_allocated()) / 2**20)


if __name__ == "__main__":
    set_allocator_variables()
    print_peak_memory(*sys.argv[1:])
