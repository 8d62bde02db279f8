import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from edgeproof.graph.twin.operators.stem import Stem


def pairs(low, high):
    return st.lists(st.integers(low, high), min_size=2, max_size=2)


@given(size=pairs(7, 15), kernel=pairs(1, 7), strides=pairs(2, 5), padding=pairs(0, 3), channels=st.integers(1, 3))
def test_its_gradient_is_that_of_the_convolution(size, kernel, strides, padding, channels):
    torch.manual_seed(0)
    x, weight, bias = (
        torch.rand(2, channels, *size, requires_grad=True),
        torch.randn(4, channels, *kernel),
        torch.randn(4),
    )
    ours, theirs = (conv(x, weight, bias, strides, padding) for conv in (Stem.apply, functional.conv2d))
    direction = torch.randn_like(theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, direction) for y in (ours, theirs)), atol=1e-4, rtol=0)
