"""The Triton kernels: interpreted and compiled anywhere, and run where there is a GPU. Needs no Ray."""

import os
import re
import subprocess
import sys

import pytest
import torch
from support import ROOT

triton = pytest.importorskip("triton")

import cuda_checks  # noqa: E402

from pathgcn.nn import PathGCN  # noqa: E402
from pathgcn.nn.backends.cuda import launch  # noqa: E402

INTERPRETED = """
import pathlib, sys
from cuda_checks import *
from generated_graphs import generate_labelled_graphs
check_walks_and_transition("cpu", 40)
check_walks_from_some_nodes("cpu")
check_dropout("cpu")
check_relabelling("cpu")
check_operators("cpu", (9, 5, 4, 20))
check_operators("cpu", (6, 130, 2, 3))
for block, count, readout in (("bare", 5, "max"), ("initial", None, None), ("residual", 5, "mean")):
    check_training_step("cpu", 40, 19, block, count, readout)
check_static_training(pathlib.Path(sys.argv[1], "nodes"), "synthetic:nodes=80,degree=3,features=4", batch_nodes=40)
graphs = generate_labelled_graphs(14, 6, 8)
check_static_training(pathlib.Path(sys.argv[1], "graphs"), graphs, batch_graphs=4, paths="exact")
"""


def test_kernels_match_the_cpu_in_the_interpreter(tmp_path):
    variables = {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    options = {"env": os.environ | variables, "check": False}
    process = subprocess.run([sys.executable, "-c", INTERPRETED, tmp_path], capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr


def record_launches(monkeypatch, dtype, channels):
    """The distinct kernel specialisations of a training step. No kernel runs, so the tensors hold no values."""
    from triton.runtime.jit import JITFunction, mangle_type

    launches = {}

    def record_launch(kernel, *arguments, grid, warmup, num_warps=4, enable_fp_fusion=True, **constants):
        values = dict(zip(kernel.arg_names, arguments, strict=False)) | constants
        signature, constexprs, attributes = {}, {}, {}
        for parameter in kernel.params:
            value = values[parameter.name]
            if parameter.is_constexpr or value is None:
                signature[parameter.name], constexprs[parameter.name] = "constexpr", value
            else:
                signature[parameter.name] = parameter.annotation_type or mangle_type(value)
            if isinstance(value, torch.Tensor):
                value.data.zero_()  # Later steps use some outputs as indices.
                attributes[parameter.num,] = [["tt.divisibility", 16]]
        source = triton.compiler.ASTSource(kernel, signature, constexprs, attributes)
        launches[source.hash()] = source, {"num_warps": num_warps, "enable_fp_fusion": enable_fp_fusion}

    edges = cuda_checks.generate_hub_edges(40)
    with monkeypatch.context() as patch, cuda_checks.use_cuda_backend("cpu"):
        patch.setattr(JITFunction, "run", record_launch)
        for block, count, weights in (("initial", 5, None), ("residual", None, torch.rand(edges.shape[1]))):
            model = PathGCN(3, channels, 2, 2, count=count, block=block).to(dtype)
            model(torch.randn(40, 3).to(dtype), edges, None, weights).sum().backward()
        cuda_checks.CudaBackend().relabel_nodes(edges.int(), torch.zeros((3, 1), dtype=torch.int64), 40, 0, 0)
    return launches.values()


@pytest.mark.parametrize(("architecture", "dtype", "channels"), [(80, torch.float32, 37), (90, torch.bfloat16, 256)])
def test_kernels_compile_without_register_spills(architecture, dtype, channels, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    names = set()
    for source, options in record_launches(monkeypatch, dtype, channels):
        compiled = triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=options)
        (cubin := tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
        assert re.search(r"STACK:(\d+)", usage)[1] == "0", (source.name, usage)
        names.add(source.name)
    code = "".join(path.read_text() for path in (ROOT / "nn/backends/cuda").glob("*.py"))
    assert names == set(re.findall(r"def (\w+_kernel)\(", code)) - {launch.launch_kernel.__name__}


@pytest.mark.gpu
@pytest.mark.parametrize("node_count", [5, 30_000])
def test_walks_and_transition_equal_the_cpus(node_count):
    cuda_checks.check_walks_and_transition("cuda", node_count)


@pytest.mark.gpu
def test_relabelling():
    cuda_checks.check_relabelling("cuda")


@pytest.mark.gpu
def test_dropout_mask_equals_the_cpus():
    cuda_checks.check_dropout("cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shape", [(1, 1, 2, 1), (300, 65, 5, 5), (3000, 130, 3, 20)])
def test_operator_matches_the_literal_form(shape, dtype):
    cuda_checks.check_operators("cuda", shape, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "readout", "channels"), [(5, None, 64), (None, "sum", 37), (3, "max", 300)])
@pytest.mark.parametrize("block", ["bare", "initial", "residual"])
def test_training_step_matches_the_cpus(block, count, readout, channels):
    cuda_checks.check_training_step("cuda", 5000, channels, block, count, readout)
