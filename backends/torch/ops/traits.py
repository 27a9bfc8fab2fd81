"""What recording needs to know of an op. It is read from the op's schema, once."""

from typing import Any, NamedTuple

import torch

from slimskip.backends.algorithms.planning.summary import Avoidable
from slimskip.backends.torch import internals

CUSTOM = "a custom autograd function may have written it"
UNTRACKED = "it was made without gradients"
BLANK = "it began as a blank buffer, which any code may fill"
WRITTEN = "it was written in place in a way that cannot be repeated"
CHECKPOINT = Avoidable(
    "the model's own gradient checkpointing is on, and decides for its blocks. Turn it off, in "
    "Transformers by `model.gradient_checkpointing_disable()`. PEFT's "
    "`prepare_model_for_kbit_training` turns it on unless `use_gradient_checkpointing=False`"
)
UNUSUAL = "it comes from a sparse, nested, quantised or conjugate tensor"

_BLANKS = {
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    *(f"{new}{name}" for new in ("", "new_") for name in ("zeros", "ones", "full")),
    *("zeros_like", "ones_like", "full_like"),
}
# These have a state that no generator shows, or add in an order that threads decide.
_UNREPEATABLE = {
    *("_cudnn_rnn", "miopen_rnn", "_cudnn_init_dropout_state", "_lstm_mps"),
    *("index_add", "index_reduce", "index_put", "_index_put_impl", "_unsafe_index_put", "put"),
    *("index_copy", "scatter", "scatter_add", "scatter_reduce", "bincount", "histc", "resize"),
    *("resize_as", "max_unpool2d", "max_unpool3d", "_ctc_loss", "_cudnn_ctc_loss"),
    *("median", "nanmedian", "kthvalue"),  # any of several equal elements may be chosen
}
# On a GPU these may add in another order each time, which changes only the last bits.
_VARYING = {
    *("cumsum", "cumprod", "_logcumsumexp", "nll_loss2d_forward", "convolution", "_convolution"),
}
_FILLS = {"bernoulli_", "normal_", "uniform_", "exponential_", "random_"}
# Their results do not depend on the running statistics, which they write without saying so.
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
# Their kernels multiply matrices by calling other ops, which autocast may reach. Each is listed
# with the op that users call, since a rule of autocast's for that one turns it off inside.
_COMPOSED = {
    "_trilinear": "bilinear",
    "_native_multi_head_attention": "_native_multi_head_attention",
    "_transformer_encoder_layer_fwd": "_transformer_encoder_layer_fwd",
    "linalg_pinv": "linalg_pinv",
    "linalg_polar": "linalg_polar",
    "linalg_lstsq": "linalg_lstsq",
    "linalg_matrix_exp": "linalg_matrix_exp",
}
_LOOKUPS = {"embedding", "_embedding_bag", "_embedding_bag_forward_only", "index", "index_select"}
_SLICES = {"select", "slice", "split", "split_with_sizes", "unbind", "diagonal", "unfold"}
_UNSAFE_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_ONEDNN_PRODUCT = "mkldnn::_linear_pointwise"  # it is as pure as `mm`
_COLLECTIVES = {"c10d", "_c10d_functional", "c10d_functional"}


class Traits(NamedTuple):
    """Arguments are given as (position, name), since a call may pass them either way."""

    name: str
    run: Any
    obstacle: str | None = None  # why its results are kept
    takes_tensors: tuple[bool, ...] = ()  # for each argument, whether it may; empty if not known
    is_view: bool = False
    is_plain_view: bool = False  # it is none of the kinds of view below, and changes no tensor
    is_slice: bool = False  # a view whose backward makes a gradient for all of its argument
    is_pointwise: bool = False
    is_simple: bool = False  # it is pure, and makes new tensors
    is_odd_view: bool = False  # a layout cannot describe its result
    counts_anew: bool = False  # it is a view with a version counter of its own
    is_foreign: bool = False  # so it may write whatever it is given
    pure_op: Any = None  # the op itself, if it is foreign and declares no effects
    writes: tuple[tuple[int, str], ...] = ()
    writes_all: bool = False
    statistics: tuple[tuple[int, str], ...] = ()
    is_batch_norm: bool = False
    draws: bool = False
    generator: tuple[int, str] | None = None
    dropout: tuple[int, str] | None = None
    fills: bool = False  # it overwrites its argument without reading it
    looks_up: bool = False  # it reads only some rows of its first argument
    may_vary: bool = False  # it may round in another way when it runs again
    copies: bool = False  # perhaps from one device to another
    called_as: str | None = None  # if its kernel may call ops that autocast changes


def argument(place: tuple[int, str], args: Any, kwargs: dict[str, Any]) -> Any:
    return args[place[0]] if place[0] < len(args) else kwargs.get(place[1])


def traits_of(op: Any) -> Traits:
    if not hasattr(op, internals.schema.name):  # a higher-order op, which runs any code
        return Traits(op.name(), op, f"`{op.name()}` is not known to be pure", is_foreign=True)
    schema = internals.schema(op)
    space, _, name = schema.name.partition("::")
    places = {each.name: (at, each.name) for at, each in enumerate(schema.arguments)}
    writes = tuple(places[a.name] for a in schema.arguments if a.alias_info and a.is_write)
    run, draws = internals.bare_op(op), torch.Tag.nondeterministic_seeded in op.tags
    if space != "aten" and schema.name != _ONEDNN_PRODUCT:
        why = f"`{schema.name}` is not known to be pure"
        foreign, writes_all = space != "prim", space in _COLLECTIVES
        own = Traits(name, run, why, is_foreign=foreign, writes=writes, writes_all=writes_all)
        is_pure = foreign and not (draws or writes_all) and _declares_no_effects(schema)
        called_as = op.name() if foreign else None
        return own._replace(draws=draws, called_as=called_as, pure_op=op if is_pure else None)
    statistics = tuple(places[each] for each in ("running_mean", "running_var") if each in places)
    statistics = () if "backward" in name or "no_training" in name else statistics
    obstacle = None
    if name in _BLANKS:
        obstacle = BLANK
    elif name.removesuffix("_") in _UNREPEATABLE or (statistics and name not in _BATCH_NORMS):
        obstacle = f"`{name}` may give another result when it runs again"
    elif writes and (writes != ((0, "self"),) or name.startswith(("_foreach", "_fused", "_amp"))):
        obstacle = WRITTEN
    reshapes = torch.Tag.inplace_view in op.tags and not name.startswith("resize")
    copies = name in ("_to_copy", "copy_")
    is_odd_view = name.startswith(("_conj", "_neg_view", "_nested"))
    return Traits(
        name,
        run,
        obstacle,
        takes_tensors=tuple("Tensor" in str(each.type) for each in schema.arguments),
        is_plain_view=op.is_view and not (writes or is_odd_view or name in _UNSAFE_VIEWS),
        is_slice=name in _SLICES,
        is_pointwise=torch.Tag.pointwise in op.tags,
        is_view=op.is_view or reshapes or name in _UNSAFE_VIEWS or name == "record_stream",
        counts_anew=name in _UNSAFE_VIEWS,
        is_simple=not (obstacle or writes or statistics or draws or copies or name == "clone"),
        is_odd_view=is_odd_view,
        writes=writes,
        statistics=statistics,
        is_batch_norm=name in _BATCH_NORMS,
        draws=draws,
        generator=places.get("generator"),
        dropout=places.get("dropout_p"),
        fills=name in _FILLS,
        looks_up=name in _LOOKUPS,
        may_vary=name.removesuffix("_") in _VARYING,
        copies=copies,
        called_as=f"aten::{_COMPOSED[name]}" if name in _COMPOSED else None,
    )


def _declares_no_effects(schema: Any) -> bool:
    """It writes and returns none of its arguments, takes no object, and gives only tensors."""
    arguments, results = schema.arguments, schema.returns
    if any(each.alias_info or "__torch__" in str(each.type) for each in (*arguments, *results)):
        return False
    return bool(results) and all("Tensor" in str(each.type) for each in results)
