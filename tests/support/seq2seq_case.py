import importlib
import itertools


def error_rate_on_a_users_pairs(example, folder):
    """Train `example` to spell out short words, from a file as a Windows editor saves it."""
    words = ["".join(word) for size in (2, 3) for word in itertools.product("abcde", repeat=size)]
    lines = ["\ufeffsource\ttarget", "", *(f"{word}\t{' '.join(word.upper())}" for word in words)]
    path = folder / "pairs.tsv"
    path.write_bytes("\r\n".join(lines).encode())
    return importlib.import_module(f"examples.{example}").main(
        ["--pairs", str(path), "--epochs", "25"]
    )
