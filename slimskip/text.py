"""Names and tables as the tools print them."""

from collections.abc import Sequence


def printable(text: str, width: int) -> str:
    """`text` on one line of at most `width` characters. A path's end says most, so it stays."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return text if len(text) <= width else "..." + text[3 - width :]


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
