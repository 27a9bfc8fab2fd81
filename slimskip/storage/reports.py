"""What the commands print about a file or a shard set."""

from pathlib import Path

from slimskip.backends.sizes import format_bytes
from slimskip.storage.formats.layout import lay_out
from slimskip.storage.shards.index import Index
from slimskip.storage.survey import Survey

_LISTED_TENSORS = 20


def describe_file(path: Path) -> str:
    survey = Survey(path, verify=False)
    used, stored = survey.used, path.stat().st_size
    lines = [
        f"{path}: {format_bytes(used)} used of {format_bytes(stored)} stored ({used / stored:.1%})"
    ]
    sizes = {view: lay_out([view]).nbytes for view in survey.views}
    # Those that leave most of their storage unused come first.
    ranked = sorted(sizes, key=lambda view: (sizes[view] - view.owner.nbytes, -sizes[view]))
    for view in ranked[:_LISTED_TENSORS]:
        lines.append(
            f"  {survey.name_of(view)!r}: {view.dtype.name} {list(view.shape)} uses "
            f"{format_bytes(sizes[view])} of {format_bytes(view.owner.nbytes)}"
        )
    if len(ranked) > _LISTED_TENSORS:
        lines.append(f"  and {len(ranked) - _LISTED_TENSORS:,} more tensors")
    if survey.rewrite and survey.spare > 0:
        lines.append("`slimskip shrink` would drop the unused bytes.")
    return "\n".join(lines)


def describe_set(index: Index) -> str:
    used = index.samples * sum(field.nbytes for field in index.fields.values())
    stored = sum(shard.nbytes for shard in index.shards)
    summary = (
        f"{index.folder}: {index.samples:,} samples in {len(index.shards):,} shards, "
        f"{format_bytes(used)} used of {format_bytes(stored)} stored"
    )
    return "\n".join([summary, *(f"  {name!r}: {field}" for name, field in index.fields.items())])
