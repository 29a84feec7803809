import torch
from hypothesis import strategies as st

seeds = st.integers(0, 2**20)


def randn(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
