"""The benchmarks' workloads, at sizes that take no time."""

import pytest

from benchmarks import compiled_models, planning_torch


@pytest.mark.parametrize("family", ["tiny-resnet", "tiny-llama"])
def test_a_workload_names_its_batch_as_its_model_does(family):
    model, batch, loss, _ = compiled_models.build(family, "plain")
    assert loss(model(**batch)).requires_grad


def test_each_loop_is_recorded_at_about_the_length_asked_for():
    for ops in (400, 400, 800):
        assert len(planning_torch.recorded_loop(ops).ops) == pytest.approx(ops, rel=0.1)
