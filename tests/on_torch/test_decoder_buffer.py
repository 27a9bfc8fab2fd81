import copy
import pickle
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from slimskip.layers.checks import MODES
from slimskip.layers.torch.step_buffer import StepBuffer


def filled(values, steps=None, axis=1, **options):
    buffer = StepBuffer(steps or len(values), axis, **options)
    for step, value in enumerate(values):
        buffer = buffer.write(step, value)
    return buffer


@settings(max_examples=60)
@given(
    st.data(), st.lists(st.integers(0, 3), max_size=3), st.integers(1, 6), st.sampled_from(MODES)
)
def test_it_is_a_stack_in_any_order_and_on_any_axis(data, shape, length, mode):
    axis = data.draw(st.integers(-len(shape) - 1, len(shape)))
    source = torch.randn(length, *shape, dtype=torch.float64, requires_grad=True)
    buffer = StepBuffer(length + data.draw(st.integers(0, 2)), axis, mode=mode)
    for step in data.draw(st.permutations(range(length))):
        buffer = buffer.write(step, source[step].sin())
    found, wanted = buffer.stack(), torch.stack([row.sin() for row in source], axis)
    assert torch.equal(found, wanted)
    gradient = torch.randn_like(wanted)
    assert torch.equal(*(torch.autograd.grad(y, source, gradient)[0] for y in (found, wanted)))


def test_second_and_forward_derivatives():
    source = torch.randn(3, 2, dtype=torch.float64, requires_grad=True)

    def function(source):
        return filled([source[0] ** 3, torch.ones(2).double(), source[1] * source[2]]).stack()

    assert torch.autograd.gradcheck(function, source, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, source)
    jacobian = torch.autograd.functional.jacobian(function, source)
    assert torch.allclose(torch.func.jacrev(function)(source), jacobian)


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.bfloat16])
def test_the_dtype_comes_from_the_first_write(dtype):
    values = torch.arange(6).view(3, 2).to(dtype)
    buffer = StepBuffer(torch.tensor(3))
    for step in torch.arange(3):
        buffer = buffer.write(step, values[step])
    assert buffer.stack().dtype == dtype
    assert torch.equal(buffer.stack(), values.T)


def test_stack_copies_nothing_and_a_write_keeps_nothing():
    value = torch.ones(2, 3, requires_grad=True) + 1
    alive = weakref.ref(value.untyped_storage())
    buffer = filled([value, value])
    del value
    assert alive() is None
    assert buffer.stack().data_ptr() == buffer.stack().data_ptr()
    assert buffer.stack().is_contiguous()


class CountElements(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.elements += result.numel()
        return result


def test_the_work_of_both_passes_is_linear_in_the_steps():
    def work(steps):
        source = torch.ones(4, 5, requires_grad=True)
        with CountElements() as count:
            filled([source * 2 for _ in range(steps)]).stack().sum().backward()
        return count.elements

    assert work(200) < 10.5 * work(20)


def test_a_prefix_can_be_read_between_writes():
    def attend_to_the_past(stack_of, source):
        values = [source]
        for _ in range(4):
            values.append((stack_of(values) ** 2).mean(1).sin())
        return torch.autograd.grad(values[-1].sum(), source)

    source, buffer = torch.randn(2, 3, dtype=torch.float64, requires_grad=True), StepBuffer(9)
    torch.testing.assert_close(
        attend_to_the_past(lambda seen: buffer.write(len(seen) - 1, seen[-1]).stack(), source),
        attend_to_the_past(lambda seen: torch.stack(seen, 1), source),
    )


@pytest.mark.parametrize("mode", MODES)
def test_a_value_may_change_after_its_write(mode):
    value = torch.zeros(2)
    buffer = StepBuffer(2, mode=mode).write(0, value)
    assert buffer.write(1, value.add_(1)).stack().tolist() == [[0, 1]] * 2


def test_the_result_may_be_changed_in_place_but_not_stacked_again():
    source = torch.tensor([-1.0, 2.0], requires_grad=True)
    buffer = filled([source, source * 2])
    buffer.stack().relu_().sum().backward()
    assert source.grad.tolist() == [0, 3]
    with pytest.raises(RuntimeError, match="changed in place"):
        buffer.stack()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_by_itself(duplicate):
    buffer = filled([torch.zeros(1)], steps=2)
    other = duplicate(buffer).write(1, torch.ones(1))
    assert buffer.write(1, torch.full((1,), 2.0)).stack().tolist() == [[0, 2]]
    assert other.stack().tolist() == [[0, 1]]


def test_inference_mode_and_compile():
    def function(source):
        return filled([source * step for step in range(3)]).stack()

    source = torch.ones(2, requires_grad=True)
    with torch.inference_mode():
        assert function(source).tolist() == [[0, 1, 2]] * 2
    torch.compile(function, backend="aot_eager", fullgraph=True)(source).sum().backward()
    assert source.grad.tolist() == [3, 3]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("step", "value", "error", "message"),
    [
        (3, torch.ones(2), IndexError, "step=3, steps=3"),
        (-1, torch.ones(2), IndexError, "step=-1"),
        (0, torch.ones(2), ValueError, "step=0 again"),
        (1, torch.ones(1), ValueError, r"shape of the first, \(2,\). Received: shape \(1,\)"),
        (1, torch.ones(2).double(), ValueError, "dtype of the first"),
        (1, torch.ones(2, device="meta"), ValueError, "device of the first"),
        (1.0, torch.ones(2), TypeError, "must be an integer"),
        (True, torch.ones(2), TypeError, "must be an integer"),
        (1, [1, 1], TypeError, "holds tensors"),
    ],
)
def test_a_bad_write_is_refused_and_changes_nothing(mode, step, value, error, message):
    buffer = filled([torch.zeros(2)], steps=3, mode=mode)
    with pytest.raises(error, match=message):
        buffer.write(step, value)
    assert buffer.stack().tolist() == [[0], [0]]


def test_other_misuse_is_refused():
    with pytest.raises(ValueError, match="step 2 but not step 1"):
        filled([torch.ones(2)], steps=4).write(2, torch.ones(2)).stack()
    with pytest.raises(ValueError, match="an empty StepBuffer"):
        StepBuffer(4).stack()
    with pytest.raises(ValueError, match="from -1 to 0"):
        StepBuffer(4).write(0, torch.tensor(1.0))
    with pytest.raises(ValueError, match="at least 1"):
        StepBuffer(0)


def test_a_first_write_under_inference_mode_costs_later_ones_no_gradient():
    x, buffer = torch.ones(2, 3, requires_grad=True), StepBuffer(3)
    with torch.inference_mode():
        buffer = buffer.write(0, x * 2)
    stacked = buffer.write(1, x * 3).stack()
    assert stacked[:, :, 0].tolist() == [[2, 3], [2, 3]]
    assert torch.autograd.grad(stacked.sum(), x)[0].tolist() == [[3] * 3] * 2
