import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shieldkit as sk
from shieldkit_adapters.torch import mask_logits

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, NO_GPU])]


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.floats(width=32), st.booleans()), min_size=1, max_size=4))
def test_the_result_is_a_distribution_over_safe_actions_or_an_error(pairs):
    logits, safe = map(torch.tensor, zip(*pairs, strict=True))
    if not safe.any() or logits[safe].softmax(0).isnan().any():
        with pytest.raises(sk.NotANumber if safe.any() else sk.NoSafeAction):
            mask_logits(logits, safe)
    else:
        chances = mask_logits(logits, safe).softmax(0)
        assert not chances[~safe].any() and torch.allclose(chances[safe], logits[safe].softmax(0))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_gradients_are_finite_and_reach_only_safe_logits(device, dtype):
    logits = torch.tensor([[0.0, 1.0, math.nan]], dtype=dtype, device=device, requires_grad=True)
    masked = mask_logits(logits, np.int8([[1, 1, 0]]))
    assert (masked.dtype, masked.device) == (dtype, logits.device)
    torch.distributions.Categorical(logits=masked).entropy().sum().backward()
    assert logits.grad[0].tolist() == pytest.approx([0.1966, -0.1966, 0], abs=0.01)


@pytest.mark.parametrize("device", DEVICES)
def test_a_row_with_no_safe_action_is_named_or_falls_back(device):
    logits, safe = torch.ones(2, 3, device=device), [[True, True, False], [False] * 3]
    with pytest.raises(sk.NoSafeAction, match="in row 1"):
        mask_logits(logits, safe)
    assert mask_logits(logits, safe, fallback=2).softmax(1).tolist() == [[0.5, 0.5, 0], [0, 0, 1]]


@pytest.mark.parametrize(
    ("logits", "mask", "fallback"),
    [
        (torch.ones(2, 2), [True, False], None),
        (torch.ones(2), [0, -math.inf], None),
        (torch.ones(2, dtype=int), [1, 1], None),
        (torch.ones(()), True, None),
        (torch.ones(2), [1, 1], -1),
    ],
)
def test_bad_arguments_are_refused(logits, mask, fallback):
    with pytest.raises(sk.InvalidInput, match="mask_logits needs"):
        mask_logits(logits, mask, fallback=fallback)
