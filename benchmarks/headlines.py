"""The README's tables: our way of running each model, beside the strongest peer in the same run."""

from collections.abc import Mapping
from typing import NamedTuple

from benchmarks.results import Results
from benchmarks.tables import Table, is_ours, mebibytes, saving

# Peaks within this factor of the least one count as equal.
TIE = 1.05


class Headline(NamedTuple):
    """`row` is ours in the race, and `tool` is what a user writes to get it."""

    model: str
    tool: str = "`convert`"
    row: str = "lean"


HEADLINES = {
    "rows.labels": Headline("Llama, 16,000 classes"),
    "compiler.converted-llama": Headline("Llama, all compiled"),
    "quantised.4-bit": Headline("QLoRA, 256 classes"),
    "planning.vit": Headline("ViT-tiny"),
    "planning.resnet": Headline("ResNet-50"),
    "compiler.converted-resnet18": Headline("ResNet-18, all compiled"),
    "planning.esrgan": Headline("ESRGAN"),
    "planning.unet": Headline("U-Net++"),
    "slabs.basic": Headline("3-D U-Net", "`max_bytes`", "slabs"),
    "planning.keras-unet": Headline("U-Net in Keras"),
    "dense.torch": Headline("DenseNet-BC-100", "`DenseBlock`"),
    "skips.torch": Headline("Skip graph", "`SkipGraph`"),
    "decoder.torch": Headline("Attention decoder", "`Decoder`"),
    "loss.torch": Headline("Smoothed loss", "`LinearCrossEntropy`"),
}
FIRST_SCREEN = {
    "rows.labels": Headline("Language model (a small Llama)"),
    "planning.unet": Headline("U-Net++"),
    "convert.torchvision": Headline("DenseNet-121"),
}


def strongest_peer(race: Table) -> str:
    """The rival without slimskip that takes the least memory, and of equals the fastest."""
    peers = {name: point for name, point in race.points.items() if not is_ours(name)}
    least = min(peak for peak, _ in peers.values())
    equals = [name for name, (peak, _) in peers.items() if peak <= TIE * least]
    return min(equals, key=lambda name: peers[name][1])


def first_screen(found: Results) -> str:
    rows = []
    for headline, race in _measured(FIRST_SCREEN, found):
        shown = ("plain", strongest_peer(race), headline.row)
        plain, peer, ours = (mebibytes(race.points[name][0]) for name in shown)
        _, peers_time, our_time = (race.points[name][1] for name in shown)
        cells = [f"{peer} MiB, {peers_time:.2f}", f"**{ours} MiB**, {our_time:.2f}"]
        rows.append([headline.model, f"{plain} MiB", *cells])
    columns = ["A step's peak, and its time over plain code's", "Plain", "Best peer", "`convert`"]
    return Table("", columns, rows).grid()


def headlines(found: Results) -> str:
    rows, cpus = [], set()
    for headline, race in _measured(HEADLINES, found):
        plain, peer = mebibytes(race.points["plain"][0]), strongest_peer(race)
        cells = [saving(race, headline.row), headline.tool, saving(race, peer), peer]
        rows.append([headline.model, plain, *cells])
        cpus.add(race.cpu)
    columns = ["", "Plain MiB", "slimskip", "With", "Best peer", "Which is"]
    return (
        f"{Table('', columns, rows).grid()}\n\n"
        'Memory is the peak of a training step\'s tensors, without the weights. "3.0x at 1.25" is a'
        " third of plain code's memory, in 1.25 of its time. The best peer is the smallest rival in"
        f" the same run. All ran on one thread of {' or '.join(sorted(cpus))}."
    )


def _measured(wanted: Mapping[str, Headline], found: Results) -> list[tuple[Headline, Table]]:
    return [(headline, found[name]) for name, headline in wanted.items() if name in found]
