"""What differs between two sets of records."""

# A model's figures by name, or only "failed" with the reason.
Record = dict[str, int | float | str | None]
Records = dict[str, Record]

ROUGH_PEAK = "measured peak, roughly"
_NOISE = 0.1  # of a rough peak; every other figure must be equal
_MISSING: Record = {"failed": "it was not run"}


def changes(old: Records, new: Records) -> dict[str, list[str]]:
    """For each model that differs or fails, a line about each difference."""
    found = {name: _lines(old.get(name, _MISSING), new.get(name, _MISSING)) for name in old | new}
    return {name: lines for name, lines in found.items() if lines}


def _lines(old: Record, new: Record) -> list[str]:
    sides = {"old": old, "new": new}
    failures = [
        f"the {side} side failed: {r['failed']}" for side, r in sides.items() if "failed" in r
    ]
    return failures or [
        f"{key}: {_change(old.get(key), new.get(key))}"
        for key in old | new
        if _differs(key, old.get(key), new.get(key))
    ]


def _differs(key: str, old: object, new: object) -> bool:
    if key == ROUGH_PEAK and isinstance(old, int) and isinstance(new, int):
        return abs(new - old) > _NOISE * old
    return old != new


def _change(old: object, new: object) -> str:
    if isinstance(old, int) and isinstance(new, int) and old:
        return f"{old:,} -> {new:,} bytes ({new / old - 1:+.1%})"
    return " -> ".join("none" if each in (None, "") else str(each) for each in (old, new))
