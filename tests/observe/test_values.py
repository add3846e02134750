import math

import pytest
import torch

from gradwatch.observe import reading, values


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("shape", [(5000,), (300, 512)])
def test_a_digest_is_of_the_elements_that_are_listed(dtype, shape):
    tensor = torch.zeros(shape, dtype=dtype)
    empty, sampled = reading.digest(tensor), values.sample(tensor, values.SAMPLE_SIZE)
    tensor.fill_(1)
    sampled.zero_()
    assert reading.digest(tensor) == empty
    sampled[-1] = 1
    assert reading.digest(tensor) != empty


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.complex64])
@pytest.mark.parametrize("shape", [(3,), (50_000, 8)])
@pytest.mark.parametrize("layout", [torch.clone, torch.t, torch.Tensor.to_sparse])
def test_one_bad_element_anywhere_shows_in_the_totals(dtype, shape, layout):
    tensor = torch.zeros(shape, dtype=dtype)
    others = [torch.ones(2)] * 300
    assert sum(reading.squares([*others, layout(tensor)]).value()) == pytest.approx(600)
    assert reading.are_zero([others[0], layout(tensor)]).value() == [False, True]
    tensor.view(-1)[-2] = torch.nan
    assert math.isnan(sum(reading.squares([*others, layout(tensor)]).value()))
    assert math.isnan(reading.peak(layout(tensor))) and reading.nonfinite_count(layout(tensor)) == 1


def test_a_value_is_copied_since_its_memory_may_be_reused():
    tensors = [torch.ones(2), torch.ones(1, dtype=torch.bfloat16), None, torch.ones(3)]
    pending = reading.read(tensors)
    for tensor in tensors[:2]:
        tensor.zero_()
    assert list(map(reading.listed, pending.value())) == [[1, 1], [1], [], [1, 1, 1]]


def test_places_are_chosen_evenly_among_the_flagged():
    places, count = values.evenly_among(torch.arange(40) % 10 == 3, 2)
    assert (places.tolist(), count.item()) == ([3, 23], 4)
