"""From each framework's tensors to views and back, without copying where the framework allows."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from slimskip.backends.frameworks import dtype_name, framework_of, require
from slimskip.layers.checks import check_choice
from slimskip.storage import attributes
from slimskip.storage.checks import expect_shape
from slimskip.storage.dtypes import dtype_named
from slimskip.storage.views import Device, View, contiguous_strides

FrameworkName = Literal["numpy", "torch", "tensorflow", "keras"]
_FRAMEWORKS: tuple[FrameworkName, ...] = ("numpy", "torch", "tensorflow", "keras")


def view_of(tensor: Any) -> View | None:
    """The view of a tensor or variable; None for anything else."""
    if isinstance(tensor, View):
        return tensor
    if is_a(tensor, "keras", "Variable"):
        tensor = tensor.value
    if is_a(tensor, "jax", "Array"):
        tensor = np.asarray(tensor)
    if isinstance(tensor, np.ndarray):
        view = _view_of_array(tensor)
    elif framework := framework_of(tensor):
        view = _view_of_torch(tensor) if framework == "torch" else _view_of_tensorflow(tensor)
    else:
        return None
    expect_shape(view.shape, "A tensor's shape")
    return view


def is_a(value: object, module: str, class_name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def _view_of_array(array: NDArray[Any]) -> View:
    if isinstance(array, np.ma.MaskedArray):
        raise ValueError("A mask cannot be stored; pass `.data` and `.mask` as two arrays.")
    attributes.check_array(array)
    dtype = dtype_named(array.dtype.name)
    source = View(dtype, array.ctypes.data, array.shape, array.strides, array)
    if array.dtype.isnative:
        return source
    file_map = source.file_map()

    def fetch_swapped(part: View) -> NDArray[Any]:
        swapped = replace(part, device=None).raw_array().view(array.dtype).byteswap()
        if file_map:
            file_map.release(*part.bounds)
        return np.asarray(swapped.view(dtype.raw))

    return replace(source, device=Device(("big-endian", dtype), fetch_swapped))


def _view_of_torch(tensor: Any) -> View:
    torch = sys.modules["torch"]
    wraps_others = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    has_no_data = tensor.is_meta or torch.nn.parameter.is_lazy(tensor)
    if tensor.layout != torch.strided or tensor.is_nested or has_no_data or wraps_others:
        raise ValueError(
            "Only dense tensors that hold their own data can be stored; convert it first, as with "
            f"`.to_dense()` or `.full_tensor()`. Received: a {type(tensor).__name__} with "
            f"layout={tensor.layout}, device={tensor.device}, is_nested={tensor.is_nested}"
        )
    dtype = dtype_named(dtype_name(tensor))
    state, subclass = attributes.of_torch(tensor)
    data = tensor.detach().resolve_conj().resolve_neg()
    view = View(
        dtype,
        data.data_ptr(),
        tuple(data.shape),
        tuple(stride * dtype.size for stride in data.stride()),
        data,
        requires_grad=tensor.requires_grad,
        parameter=isinstance(tensor, torch.nn.Parameter) and subclass is None,
        attributes=state,
        subclass=subclass,
    )
    return view if data.device.type == "cpu" else on_torch_device(view)


def on_torch_device(view: View) -> View:
    """Read `view.owner`, a torch tensor, through copies to the host."""
    torch, tensor = sys.modules["torch"], view.owner
    storage = tensor.untyped_storage()
    all_bytes = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)

    def fetch(part: View) -> NDArray[Any]:
        chosen = all_bytes.as_strided(
            (*part.shape, part.dtype.size), (*part.strides, 1), part.address
        )
        return np.asarray(chosen.contiguous().cpu().numpy().view(part.dtype.raw)[..., 0])

    device = Device((str(tensor.device), storage.data_ptr()), fetch)
    return replace(view, address=tensor.storage_offset() * view.dtype.size, device=device)


def _view_of_tensorflow(original: Any) -> View:
    tf = sys.modules["tensorflow"]
    if not tf.executing_eagerly() or isinstance(original, tf.SparseTensor | tf.RaggedTensor):
        raise ValueError(
            "Only dense tensors can be stored, and only outside tf.function. "
            f"Received: a {type(original).__name__}"
        )
    tensor = tf.convert_to_tensor(original)  # shares a variable's buffer
    dtype = dtype_named(tensor.dtype.name)
    shape = tuple(tensor.shape)
    view = View(dtype, 0, shape, contiguous_strides(shape, dtype.size), tensor)
    if not view.nbytes:
        return view
    if "CPU" not in tensor.backing_device or dtype.name.startswith("float8"):  # has no bitcast
        return on_tensorflow_device(view, id(original))
    # `.numpy()` would copy. The buffer protocol does not, but it knows only NumPy's own types.
    with tf.device(tensor.backing_device):
        bits = tf.bitcast(tensor, dtype.raw.name) if dtype.name == "bfloat16" else tensor
    array = np.asarray(memoryview(bits))
    return replace(view, address=array.ctypes.data, owner=array)


def on_tensorflow_device(view: View, key: object) -> View:
    """Read `view.owner`, a TensorFlow tensor, through copies to the host."""
    flat = sys.modules["tensorflow"].reshape(view.owner, [-1])

    def fetch(part: View) -> NDArray[Any]:
        start, end = (address // part.dtype.size for address in part.bounds)
        host = flat[start:end].numpy().view(np.uint8)
        return np.ndarray(part.shape, part.dtype.raw, host, 0, part.strides)

    return replace(view, address=0, device=Device(key, fetch))


def resolve_framework(framework: object) -> FrameworkName:
    """Check a `framework=` argument and import it; "keras" stands for its backend."""
    name = check_choice("framework", "numpy" if framework is None else framework, _FRAMEWORKS)
    module = require(name)
    if name != "keras":
        return name
    backends: dict[str, FrameworkName] = {"torch": "torch", "tensorflow": "tensorflow"}
    return backends.get(module.backend.backend(), "numpy")


class TensorMaker:
    """Turns views of byte arrays into tensors, keeping whatever memory they share."""

    def __init__(self, framework: FrameworkName) -> None:
        self._framework = framework
        self._made: dict[object, Any] = {}
        self._storages: dict[int, Any] = {}

    def __call__(self, view: View, state: Mapping[str, Any] | None = None) -> Any:
        """`state` has the attributes that a torch tensor is to get."""
        identity = view.identity
        if identity not in self._made:
            self._made[identity] = self._make(view, state or {})
        return self._made[identity]

    def _make(self, view: View, state: Mapping[str, Any]) -> Any:
        offset = view.address - view.owner.ctypes.data
        framework = "numpy" if view.is_array else self._framework
        if framework == "torch":
            return self._make_torch(view, offset, state)
        array = np.ndarray(view.shape, view.dtype.for_numpy(), view.owner, offset, view.strides)
        if framework == "tensorflow":
            return sys.modules["tensorflow"].convert_to_tensor(array)
        return array

    def _make_torch(self, view: View, offset: int, state: Mapping[str, Any]) -> Any:
        torch, size = require("torch"), view.dtype.size
        if id(view.owner) not in self._storages:
            self._storages[id(view.owner)] = torch.from_numpy(view.owner).untyped_storage()
        tensor = torch.empty(0, dtype=getattr(torch, view.dtype.name), device="cpu").set_(
            self._storages[id(view.owner)],
            offset // size,
            view.shape,
            [stride // size for stride in view.strides],
        )
        learns = view.requires_grad and (tensor.is_floating_point() or tensor.is_complex())
        if view.parameter:
            tensor = torch.nn.Parameter(tensor, requires_grad=learns)
        elif view.subclass:
            tensor = tensor.as_subclass(attributes.subclass_named(view.subclass))
        vars(tensor).update(state)
        return tensor.requires_grad_() if learns else tensor
