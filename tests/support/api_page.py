"""Comparing docs/api.md with the code.

A section lists names as bullets, and a class's members as bullets under it. Each bullet opens with
its names in code spans, and then has a colon.
"""

import dataclasses
import inspect
import re
from pathlib import Path

import slimskip

PAGE = Path(__file__).parents[2] / "docs" / "api.md"


def entries(title):
    """(is nested, code span) for each name in a section."""
    text = PAGE.read_text(encoding="utf-8").split(f"\n## {title}\n")[1].split("\n## ")[0]
    for indent, spans in re.findall(r"^( *)- ((?:`[^`]+`(?:, )?)+):", text, re.M):
        for span in re.findall(r"`([^`]+)`", spans):
            yield bool(indent), span


def documented(module):
    """The signature, or else None, of each name and each `Class.member`."""
    found, owner = {}, None
    for nested, span in entries(f"`{module.__name__}`"):
        name, bracket, rest = span.partition("(")
        owner = owner if nested else name
        signature = inspect.signature(eval(f"lambda {rest[:-1]}: None")) if bracket else None
        found[f"{owner}.{name}" if nested else name] = signature and str(signature)
    return found


def is_ours(thing):
    return thing.__module__.startswith("slimskip")


def signature_of(*functions):
    """Without types. Each function hands its `**kwargs` to the next one's keyword options."""
    parameters = {}
    for function in functions:
        parameters.pop("kwargs", None)
        for name, each in inspect.signature(function).parameters.items():
            if name not in ("self", "cls") and (
                function is functions[0] or each.kind >= each.KEYWORD_ONLY
            ):
                parameters.setdefault(name, each.replace(annotation=each.empty))
        if "kwargs" not in parameters:
            break
    return str(inspect.Signature(parameters.values()))


def members_of(cls):
    """Less `mode`, which the page's opening covers, and what the framework defines and calls."""
    foreign = [base for base in cls.__mro__ if not is_ours(base)]
    names = {
        name
        for base in filter(is_ours, cls.__mro__)
        for name in (*vars(base), *inspect.get_annotations(base))
        if name in ("forward", "call") or not any(hasattr(other, name) for other in foreign)
    }
    return {name for name in names - {"mode"} if not name.startswith("_")}


def public(module, results):
    """What `documented` should give. `results` are the classes that users get but never make."""
    exported = {
        name: thing
        for name, thing in vars(module).items()
        if not name.startswith("_") and not inspect.ismodule(thing)
        if module is slimskip or thing is not getattr(slimskip, name, None)
    }
    found = {}
    for name, thing in (exported | {cls.__name__: cls for cls in results}).items():
        if not inspect.isclass(thing):
            found[name] = signature_of(thing)
            continue
        members, found[name] = members_of(thing), None
        if thing not in results:
            makers = [base.__init__ for base in filter(is_ours, thing.__mro__)]
            found[name] = signature_of(*([thing.__new__] if "__new__" in vars(thing) else makers))
            if dataclasses.is_dataclass(thing):
                members -= {field.name for field in dataclasses.fields(thing)}
        for member in members:
            value = getattr(thing, member, None)
            found[f"{name}.{member}"] = signature_of(value) if inspect.isfunction(value) else None
    return found


def differences(module, results=(), instances=()):
    """{name: (on the page, in the code)}. `instances` vouch for attributes that no class shows."""
    page, code = documented(module), public(module, results)
    for each in instances:
        names = (f"{type(each).__name__}.{name}" for name in dir(each))
        code = {name: None for name in names if name in page} | code
    pairs = {name: (page.get(name, "missing"), code.get(name, "missing")) for name in page | code}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
