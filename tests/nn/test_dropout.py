import pytest
import torch

from pathgcn.nn.dropout import DropoutMask, apply_dropout


@pytest.mark.parametrize("relu", [False, True])
def test_dropout(relu):
    x = torch.randn(500, 301, requires_grad=True)
    y = apply_dropout(x, DropoutMask(0.3, 7), relu)
    is_active = x > 0 if relu else torch.ones_like(x, dtype=torch.bool)
    kept = y != 0
    assert kept[is_active].float().mean().item() == pytest.approx(0.7, abs=0.006)
    torch.testing.assert_close(y, x * (kept & is_active) / 0.7)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], kept / 0.7)
    assert torch.equal(y, apply_dropout(x, DropoutMask(0.3, 7), relu))
    if not relu:  # Masks are independent between seeds and between neighbouring elements.
        for other in (apply_dropout(x, DropoutMask(0.3, 8)) != 0, kept.roll(1), kept.roll(64)):
            assert (kept & other).float().mean().item() == pytest.approx(0.49, abs=0.006)
