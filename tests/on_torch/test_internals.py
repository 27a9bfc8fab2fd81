"""Each of torch's private names exists, and its loss would give a fallback or a clear error."""

import pytest
import torch
from torch import nn

import slimskip
from slimskip.backends.private import Internal, MissingInternal
from slimskip.backends.torch import internals
from slimskip.backends.torch.lifetimes import StorageReference
from slimskip.layers.torch import DenseBlock
from tests.support import internals as checks
from tests.support.comparing import assert_same
from tests.support.on_torch.dense_tools import in_mode, step

OWNERS = {
    "children parameters buffers forward_hooks forward_pre_hooks": nn.ReLU(),
    "parametrize_cache_depth": nn.utils.parametrize,
    "call_module compiled_call": nn.ReLU(),
    "wrapped_module": torch.compile(nn.ReLU(), backend="eager"),
    "base use_count": torch.ones(1),
    "handle take_ownership": torch.ones(1).untyped_storage(),
    "node_number": torch.ones(1, requires_grad=True).sin().grad_fn,
    "forward_mode_level": torch.autograd.forward_ad,
    "function_of": torch.autograd.Function._backward_cls,
    "schema can_decompose": torch.ops.aten.relu.default,
}


@pytest.mark.parametrize("name", checks.functions(internals))
def test_a_private_function(name, monkeypatch):
    if name == "raw_stream" and not torch.backends.cuda.is_built():
        pytest.skip("only a build for CUDA has it")
    checks.assert_found_and_safe_to_lose(getattr(internals, name), monkeypatch)


@pytest.mark.parametrize("name", checks.attributes(internals))
def test_a_private_attribute(name):
    (owner,) = (owner for names, owner in OWNERS.items() if name in names.split())
    checks.assert_readable_or_named(getattr(internals, name), owner)


@pytest.mark.parametrize("path", ["torch.gone:name", "torch:gone", "torch:_C.gone.name"])
def test_a_name_that_is_gone_fails_only_when_it_is_used(path):
    assert Internal(path, abs)(-1) == 1
    with pytest.raises(MissingInternal, match=path):
        Internal(path)()


def test_a_storage_from_a_weak_reference_holds_its_memory():
    x = torch.arange(4.0)
    reference = StorageReference(x.untyped_storage())
    storage = reference()
    del x
    assert torch.empty(0).set_(storage).tolist() == [0, 1, 2, 3]
    del storage
    assert reference() is None


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_every_kind_of_hook_is_seen(kind):
    module = nn.ReLU()
    assert not internals.has_hooks(module) and not internals.has_global_hooks()
    with getattr(module, f"register_{kind}_hook")(print):
        assert internals.has_hooks(module)
    with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
        assert internals.has_global_hooks()
    with pytest.raises(MissingInternal, match="_forward_hooks"):
        internals.has_hooks(object())


def test_the_fallbacks_give_the_same_step_and_the_same_profile(monkeypatch):
    block, x = DenseBlock(2, 2, 2).double(), torch.randn(2, 2, 4, 4).double()

    def layers_seen():
        return {each.layer for each in slimskip.profile(lambda: block(x)).allocations}

    expected = layers_seen()
    for internal in (internals.untracked_views, internals.profiler_scope):
        monkeypatch.setattr(internal, "found", None)
    assert layers_seen() == expected == {"DenseBlock"}
    assert_same(step(in_mode(block, "lean"), x), step(in_mode(block, "plain"), x))
