"""`register_replayable`, by which users vouch for a kernel of theirs."""

from typing import TypeVar

from slimskip.backends.frameworks import require

Function = TypeVar("Function", bound=type)


def register_replayable(function: Function) -> Function:
    """Let backward run the `forward` of this `torch.autograd.Function` again.

    It is for a function that fills its results by a raw kernel, such as one in Triton or C++. Its
    `forward` must only compute, since it then runs several times in a step. Returns `function`, so
    this also serves as a decorator.

    The function is tried out when it is first seen. It is kept after all if a second run gives
    other bits, or if it draws random numbers, writes to an argument or calls a collective. Each
    later replay is checked against the first run. Saved-tensor hooks that are not torch's own may
    round, which would spoil that check, so under those it is kept too.
    """
    if not isinstance(function, type) or not issubclass(
        function, require("torch").autograd.Function
    ):
        raise TypeError(
            "`register_replayable` takes a subclass of `torch.autograd.Function`, and not its "
            f"`apply`. Received: {function!r}"
        )
    from slimskip.backends.torch.replay.custom import functions

    functions.register(function)
    return function
