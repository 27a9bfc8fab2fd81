"""Writing a tree as a pickle, and moving the tensors of a pickle that is otherwise kept."""

import io
import itertools
import pickle
import pickletools
import struct
from argparse import Namespace
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

from slimskip.storage.checks import check_header_size
from slimskip.storage.formats.pickles.nodes import FunctionCall, Name, StorageId
from slimskip.storage.formats.pickles.reading import GETS, PUTS, Pickle
from slimskip.storage.trees import TorchValue
from slimskip.storage.views import View


def dumps(tree: object, tensors: Mapping[View, FunctionCall]) -> bytes:
    writer = _Writer(tensors, first_number=0)
    writer.put(tree)
    return pickle.PROTO + b"\x02" + writer.out + pickle.STOP


def spliced(old: Pickle, changes: Mapping[tuple[int, int], Iterable[object]]) -> bytes:
    """`old`, with other values in place of some of its spans. All other opcodes stay."""
    writer, ends = _Writer({}, first_number=max(old.memo, default=-1) + 1), dict(changes.keys())
    end, count, lost = 0, 0, set[int]()
    opcodes = itertools.chain(pickletools.genops(old.data), [(None, None, len(old.data))])
    step: Any
    for step in itertools.pairwise(opcodes):
        (opcode, number, position), (_, _, following) = step
        if position in ends:
            end = ends[position]
            for value in changes[position, end]:
                writer.put(value)
        if opcode.name in PUTS:
            number, count = count if number is None else number, count + 1
            if position < end:
                lost.add(number)
            else:
                # The memo's number is written out, since earlier entries may have been cut.
                writer.remember(number)
        elif position < end or opcode.name == "FRAME":
            continue
        elif opcode.name in GETS and number in lost:
            writer.put(old.memo[number])
            writer.remember(number)
            lost.remove(number)
        else:
            writer.out += old.data[position:following]
    return bytes(writer.out)


class _Writer:
    def __init__(self, tensors: Mapping[View, FunctionCall], first_number: int) -> None:
        self.out = bytearray()
        self._tensors, self._first_number = tensors, first_number
        self._memo: dict[object, int] = {}

    def remember(self, number: int) -> None:
        self._refer(pickle.BINPUT, pickle.LONG_BINPUT, number)

    def _refer(self, short: bytes, long: bytes, number: int) -> None:
        if number >= 1 << 32:
            raise ValueError("The pickle inside is damaged (it numbers too many values).")
        self.out += short + bytes([number]) if number < 256 else long + struct.pack("<I", number)

    def put(self, node: Any) -> None:
        if not isinstance(node, View | Name | str):
            self._put_new(node)
        elif node in self._memo:
            self._refer(pickle.BINGET, pickle.LONG_BINGET, self._memo[node])
        else:
            self._put_new(self._tensors[node] if isinstance(node, View) else node)
            self._memo[node] = self._first_number + len(self._memo)
            self.remember(self._memo[node])

    def _put_marked(self, values: Iterable[object], closing: bytes) -> None:
        self.out += pickle.MARK
        for value in values:
            self.put(value)
        self.out += closing

    def _put_state(self, node: object) -> None:
        if state := getattr(node, "__dict__", None):
            self.put(state)
            self.out += pickle.BUILD

    def _put_new(self, node: Any) -> None:
        match node:
            case Name(dotted):
                module, _, name = dotted.rpartition(".")
                self.out += pickle.GLOBAL + f"{module}\n{name}\n".encode()
            case FunctionCall(function, arguments):
                self.put(Name(function))
                self._put_marked(arguments, pickle.TUPLE + pickle.REDUCE)
            case StorageId(kind, key, location, count, is_legacy):
                fields = ["storage", Name(kind), key, location, count]
                self._put_marked([*fields, None] if is_legacy else fields, pickle.TUPLE)
                self.out += pickle.BINPERSID
            case TorchValue("dtype", name):
                self.put(Name(f"torch.{name}"))
            case TorchValue("Generator", (device, state)):
                self.put(FunctionCall("torch._C.Generator", (TorchValue("device", device),)))
                self.put(
                    (0, None, FunctionCall("torch.ByteTensor", (list(state),)))
                )  # it holds the seed
                self.out += pickle.BUILD
            case TorchValue(kind, value):
                self.put(FunctionCall(f"torch.{kind}", (value,)))
            case PurePath():
                self.put(FunctionCall(f"pathlib.{type(node).__name__}", (str(node),)))
            case Namespace():
                self.put(FunctionCall("argparse.Namespace", ()))
                self._put_state(node)
            case Counter():
                self.put(FunctionCall("collections.Counter", (dict(node),)))
            case dict():
                if isinstance(node, OrderedDict):
                    self.put(FunctionCall("collections.OrderedDict", ()))
                else:
                    self.out += pickle.EMPTY_DICT
                if node:
                    self._put_marked(itertools.chain(*node.items()), pickle.SETITEMS)
                self._put_state(node)
            case list():
                self.out += pickle.EMPTY_LIST
                self._put_marked(node, pickle.APPENDS)
            case tuple():
                self._put_marked(node, pickle.TUPLE)
            case set():
                self.put(FunctionCall("builtins.set", (sorted(node, key=repr),)))
            case bytes():
                self.put(FunctionCall("_codecs.encode", (node.decode("latin1"), "latin1")))
            case complex():
                self.put(FunctionCall("builtins.complex", (node.real, node.imag)))
            case str():
                text = node.encode(errors="surrogatepass")
                self.out += pickle.BINUNICODE + struct.pack("<I", len(text)) + text
                check_header_size(len(self.out))
            case None | int() | float():  # less the opening and closing opcodes
                self.out += pickle.dumps(node, protocol=2)[2:-1]
            case _:  # a NumPy dtype, a generator or an array of text
                pickler = pickle.Pickler(file := io.BytesIO(), protocol=2)
                # Without a memo, it writes no memo numbers that could clash with ours.
                pickler.fast = True
                pickler.dump(np.asarray(node) if isinstance(node, np.memmap) else node)
                self.out += file.getbuffer()[2:-1]
