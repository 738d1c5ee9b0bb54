import copy
import io

import pytest
import torch
from torch.nn.parameter import is_lazy

from pathgcn.nn import PathConv, PathGCN

pytestmark = pytest.mark.parametrize(
    "build_module",
    [
        lambda width, out=6: PathConv(width, out),
        lambda width, out=6: PathConv(width, out, depthwise=False),
        lambda width, out=6: PathConv((width, width), out),
        lambda width, out=6: PathGCN(width, out, 3, 2),
    ],
)


def test_first_call_materializes_for_an_existing_optimizer(build_module, edges):
    original, x = build_module(-1), torch.randn(30, 4)
    module = copy.deepcopy(original)
    module.reset_parameters()
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    with torch.inference_mode():
        module(x, edges)
    before = copy.deepcopy(module.state_dict())
    assert all(0 <= weight.abs().max() <= 1 for weight in before.values())
    build_module(4).load_state_dict(before)
    module(x, edges).square().sum().backward()
    optimizer.step()
    assert not any(torch.equal(weight, before[name]) for name, weight in module.state_dict().items())
    assert any(map(is_lazy, original.parameters()))
    with pytest.raises(ValueError, match=r"takes 4 (input )?channels, but x has 5"):
        module(torch.randn(30, 5), edges)


def test_state_dict_loads_before_the_first_call(build_module, edges):
    trained, module, x = build_module(4).eval(), build_module(-1).double().eval(), torch.randn(30, 4).double()
    for parameter in trained.parameters():
        torch.nn.init.normal_(parameter)
    file = io.BytesIO()
    torch.save(build_module(-1).state_dict(), file)
    module.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    assert any(map(is_lazy, module.parameters()))
    module.load_state_dict(trained.state_dict())
    assert torch.equal(module(x, edges), trained.double()(x, edges))
    module.reset_parameters()
    assert all(parameter.abs().max() <= 1 for parameter in module.parameters())
    with pytest.raises(RuntimeError, match=r"size mismatch for (linear\.weight|opening):"):
        build_module(-1, 7).load_state_dict(trained.state_dict())
