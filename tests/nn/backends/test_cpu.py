import pytest
import torch
from references import check_operator, convolve_literally

from pathgcn.nn import path_conv, sample_paths
from pathgcn.nn.backends.cpu.gather import choose_tiles
from pathgcn.nn.dropout import DropoutMask, apply_dropout


def test_threads_change_no_bit():
    """Large enough for the parallel kernels, prefetching and the huge-page allocator."""
    torch.manual_seed(0)
    paths = sample_paths(torch.randint(40_000, (2, 100_000)), 40_000, 3, 2, seed=0)
    x, s = torch.randn(40_000, 210, requires_grad=True), torch.randn(210, 3, requires_grad=True)
    before, results = torch.get_num_threads(), []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        y = path_conv(x, s, paths)
        results.append([y, *torch.autograd.grad(apply_dropout(y, DropoutMask(0.5, 1), relu=True), (x, s), x.detach())])
        assert torch.get_num_threads() == threads
    torch.set_num_threads(before)
    assert all(map(torch.equal, *results))
    torch.testing.assert_close(y, convolve_literally(x, s, paths.nodes))
    assert y.relu_().min() == 0


@pytest.mark.parametrize("is_exact", [False, True])
def test_a_wide_input_is_gathered_in_tiles(is_exact):
    assert choose_tiles(torch.empty(1500, 1100).numpy(), 64)[1] > 1
    check_operator(1500, 1100, 3, 2, True, is_exact)
