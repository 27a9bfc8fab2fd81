"""Sizes that remember how they were computed, so that one input's launches serve others.

A launcher computes with a `Size` as with an int. Each operation adds a formula to the size's
`Trace`. Each comparison answers for the present input, and adds a condition. Launches are right for
any input that meets all the conditions. A `Size` is no int, so any other use of it raises.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

_OPERATORS: dict[str, Callable[[int, int], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "==": operator.eq,
    "<": operator.lt,
    "<=": operator.le,
}
_NEUTRAL = {"+": 0, "-": 0, "*": 1, "//": 1}

# evaluate(inputs, choices): every size of a trace in order, or None if a condition fails.
Evaluate = Callable[[Sequence[int], bool], tuple[int, ...] | None]


class Trace:
    """Formulas and conditions, as Python source. Its sizes are named s0, s1 and so on."""

    def __init__(self, inputs: Sequence[int]) -> None:
        self.sizes = [Size(self, index, value) for index, value in enumerate(inputs)]
        self.inputs = tuple(self.sizes)
        self._formulas: dict[str, Size] = {}
        self._lines: dict[str, None] = {}  # in order, since a condition may guard a division

    def derive(self, formula: str, value: int) -> "Size":
        if formula not in self._formulas:
            self._formulas[formula] = size = Size(self, len(self.sizes), value)
            self.sizes.append(size)
            self._lines[f"{size} = {formula}"] = None
        return self._formulas[formula]

    def assume(self, condition: str, holds: bool) -> bool:
        self._lines[f"if {'not ' * holds}({condition}): return None"] = None
        return holds

    def prefer(self, condition: str, holds: bool) -> bool:
        """As `assume`, for a condition that only affects speed. A small trial skips it."""
        self._lines[f"if choices and {'not ' * holds}({condition}): return None"] = None
        return holds

    def evaluator(self) -> Evaluate:
        body = [f"{listed(self.inputs)} = inputs", *self._lines, f"return {listed(self.sizes)}"]
        evaluate: Evaluate = define("evaluate", "inputs, choices", body, {})
        return evaluate


def _arithmetic(sign: str, *, reflected: bool = False) -> Callable[["Size", Any], Any]:
    def method(size: "Size", other: Any) -> Any:
        if type(other) is int:
            if other == _NEUTRAL.get(sign) and not reflected:
                return size
            if other == 0 and sign == "*":
                return 0
        elif type(other) is not Size:
            return NotImplemented
        left, right = (other, size) if reflected else (size, other)
        value = _OPERATORS[sign](present(left), present(right))
        return size.trace.derive(f"{left} {sign} {right}", value)

    return method


def _comparison(sign: str, *, reflected: bool = False) -> Callable[["Size", Any], Any]:
    def method(size: "Size", other: Any) -> Any:
        if type(other) not in (int, Size):
            return NotImplemented
        left, right = (other, size) if reflected else (size, other)
        holds = _OPERATORS[sign](present(left), present(right))
        return holds if left is right else size.trace.assume(f"{left} {sign} {right}", holds)

    return method


class Size:
    __slots__ = ("index", "trace", "value")

    def __init__(self, trace: Trace, index: int, value: int) -> None:
        self.trace, self.index, self.value = trace, index, value

    def __repr__(self) -> str:
        return f"s{self.index}"

    def __bool__(self) -> bool:
        return self != 0

    __add__ = __radd__ = _arithmetic("+")
    __mul__ = __rmul__ = _arithmetic("*")
    __sub__, __rsub__ = _arithmetic("-"), _arithmetic("-", reflected=True)
    __floordiv__, __rfloordiv__ = _arithmetic("//"), _arithmetic("//", reflected=True)
    __mod__ = _arithmetic("%")
    __eq__ = _comparison("==")
    __lt__, __gt__ = _comparison("<"), _comparison("<", reflected=True)
    __le__, __ge__ = _comparison("<="), _comparison("<=", reflected=True)


def present(size: Any) -> Any:
    """The value for the input that is being traced."""
    return size.value if type(size) is Size else size


def larger(first: Any, second: Any) -> Any:
    """`max`, without the condition that its comparison would add."""
    value = max(present(first), present(second))
    traced = [each for each in (first, second) if type(each) is Size]
    return traced[0].trace.derive(f"max({first}, {second})", value) if traced else value


def common_factor(most: int, *values: Any) -> int:
    """The largest power of two that divides `most` and each of `values`."""
    while most > 1 and any(value % most for value in values):
        most //= 2
    return most


def reaches(size: Any, threshold: int) -> bool:
    """size >= threshold, where what is done for a large size would be right for a small one."""
    if type(size) is Size:
        return size.trace.prefer(f"{size} >= {threshold}", size.value >= threshold)
    return bool(size >= threshold)


def fixed(size: Any, *, choice: bool = False) -> int:
    """The size as an int, which becomes a condition. With `choice`, it only affects speed."""
    if type(size) is Size:
        (size.trace.prefer if choice else size.trace.assume)(f"{size} == {size.value}", True)
    return int(present(size))


def listed(items: Sequence[Any]) -> str:
    """The source of a tuple."""
    return f"({''.join(f'{item}, ' for item in items)})"


def define(name: str, parameters: str, body: Sequence[str], names: dict[str, Any]) -> Any:
    """A function from its lines, which may use `names`."""
    source = "\n    ".join([f"def {name}({parameters}):", *body])
    exec(compile(source, f"<slimskip {name}>", "exec"), names)
    return names.pop(name)
