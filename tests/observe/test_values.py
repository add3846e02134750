import pytest
import torch

from gradwatch.observe import values


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("shape", [(5000,), (300, 512)])
def test_a_digest_is_of_the_elements_that_are_listed(dtype, shape):
    tensor = torch.zeros(shape, dtype=dtype)
    empty, sampled = values.digest(tensor), values.sample(tensor, values.digest_size(tensor))
    tensor.fill_(1)
    sampled.zero_()
    assert values.digest(tensor) == empty
    sampled[-1] = 1
    assert values.digest(tensor) != empty


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.complex64])
@pytest.mark.parametrize("shape", [(3,), (50_000, 8)])
@pytest.mark.parametrize("layout", [torch.clone, torch.t, torch.Tensor.to_sparse])
def test_one_bad_element_anywhere_shows_in_the_totals(dtype, shape, layout):
    tensor = torch.zeros(shape, dtype=dtype)
    others = [torch.ones(2)] * 300
    assert all(total.isfinite() for total in values.totals([*others, layout(tensor)])[0])
    tensor.view(-1)[-2] = torch.nan
    totals, is_whole = values.totals([*others, layout(tensor)])
    assert is_whole and not all(total.isfinite() for total in totals)
