"""Checks that every name in an `internals` module has to pass."""

import inspect
import re

import pytest

from slimskip.backends.private import Attribute, Internal, MissingInternal


def declared(module, kind):
    return [name for name, value in vars(module).items() if isinstance(value, kind)]


def functions(module):
    return declared(module, Internal)


def attributes(module):
    return declared(module, Attribute)


def assert_found_and_safe_to_lose(internal, monkeypatch):
    assert callable(internal.found) or inspect.ismodule(internal.found)
    monkeypatch.setattr(internal, "found", None)
    if internal.fallback is None:
        with pytest.raises(MissingInternal, match=re.escape(internal.path)):
            internal()
    elif internal.loss:
        with pytest.warns(UserWarning, match=f"Results are unchanged, but {internal.loss[:20]}"):
            assert internal.get() is internal.fallback
    else:
        assert internal.get() is internal.fallback


def assert_readable_or_named(attribute, owner):
    """`owner` is an object of the framework's that must have the attribute."""
    attribute(owner)
    for use in (attribute, lambda stranger: attribute.set(stranger, 1)):
        with pytest.raises(MissingInternal, match=f"`object.{attribute.name}`.*Upgrade"):
            use(object())
