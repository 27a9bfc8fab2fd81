"""How each part of a converted model runs, in words that both front ends share."""

from typing import Literal, NamedTuple

Path = Literal["fused", "chunked", "grouped", "segmented", "replay", "planned", "plain", "left"]

LONGEST_STEM = 3  # convolutions; recomputing a whole network before its first block is too slow
PLAIN_MODE: tuple[Path, str] = ("plain", 'mode="plain" runs ordinary ops')
COMPILED = "it is compiled"
BITWISE = "`bitwise=True` allows only recomputing"


class Finding(NamedTuple):
    """One part of a model.

    Attributes:
        name: the module's path in torch; in Keras, the name of the part's last layer.
        kind: "dense block", "transition", "stem", "sum" and so on.
        path: how it runs, or "left" if it is not converted.
        reason: why it is left, or why it does not take the fused path.
    """

    name: str
    kind: str
    path: Path
    reason: str = ""
