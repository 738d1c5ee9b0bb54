import pytest
import torch


@pytest.fixture
def edges():
    torch.manual_seed(0)
    return torch.randint(30, (2, 90))
