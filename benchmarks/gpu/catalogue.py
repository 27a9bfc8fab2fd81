"""What the GPU command runs, the most valuable first. A new part is one line in `PIECES`."""

from typing import NamedTuple

PIECE_SECONDS = 460  # leaves room for starting up within eight minutes
MODELS = ("resnet", "llama", "vit")  # each has a builder in `models`


class Part(NamedTuple):
    """`call` is "module:function" in this package, and then its arguments, separated by spaces.

    The part is killed after `seconds`, so that one that hangs leaves time for the others.
    """

    name: str
    call: str
    seconds: int


PIECES: dict[str, list[Part]] = {
    "convert": [
        Part("resnet", "converted:beside_peers resnet", 90),
        Part("replay_tests", "testing:run tests/gpu/test_replay_cuda.py", 120),
        Part("llama", "converted:beside_peers llama", 90),
        Part("vit", "converted:beside_peers vit", 90),
        Part("slabs", "slabs:u_net", 90),
        *(Part(f"{model}_budgets", f"budgets:shares_of_plain {model}", 60) for model in MODELS),
        Part("verify", f"verifying:verify_models {' '.join(MODELS)}", 120),
    ],
    "kernels": [
        Part("dense", "dense:beside_peers", 150),
        Part("loss", "loss:beside_peers", 45),
        Part("other_tests", "testing:in_parallel --ignore=tests/gpu/test_replay_cuda.py", 240),
        Part("gated_sum", "gated_sum:beside_peers", 45),
        Part("info", "machine:kernel_paths", 30),
    ],
    "compiled": [
        Part("compiler_cache", f"compiled:fill_cache {' '.join(MODELS)}", 220),
        *(Part(f"{model}_compiled", f"compiled:peers {model}", 150) for model in MODELS),
    ],
    "dense_peers": [
        Part("dense_channels_first", "dense:channels_first", 150),
        Part("dense_compiled", "dense:compiled", 400),
    ],
    "compiled_budgets": [
        Part(f"{model}_compiled_budget", f"compiled:budget {model}", 240) for model in MODELS
    ],
}


def select(names: list[str]) -> list[list[Part]]:
    """A list of parts for each name, which is a piece's, a piece's number or a part's."""
    known = {part.name: [part] for parts in PIECES.values() for part in parts}
    known |= {str(number): parts for number, parts in enumerate(PIECES.values(), 1)} | PIECES
    if unknown := [name for name in names if name not in known]:
        raise ValueError(
            f"expected pieces or parts that --help lists. Received: {' '.join(unknown)}"
        )
    return [known[name] for name in names or PIECES]


def describe() -> str:
    return "\n".join(
        f"  {number} {name}: {' '.join(part.name for part in parts)}"
        for number, (name, parts) in enumerate(PIECES.items(), 1)
    )
