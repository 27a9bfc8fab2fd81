"""Run as a program: a launch through Triton's real launcher, into the mock of the CUDA driver."""

import ctypes
import json
import re
import sys
from unittest import mock

import triton

from benchmarks.mock_driver import DEVICE, STREAM
from slimskip.backends.frameworks import version_of

BASE = 0x7E00_0000_0000


def main():
    from slimskip.backends.kernels.dense import activation
    from slimskip.backends.kernels.runtime import execution, xla_handler
    from tests.support.kernel_tools import described

    if version_of(triton) < (3, 8):  # it asks torch for the device
        sys.modules["torch"] = torch = mock.MagicMock()
        torch.version.hip = None
        torch.cuda.current_device.return_value = DEVICE
        torch.cuda.get_device_capability.return_value = (9, 0)
    vector = described((24,), "float32")
    operands = (described((2, 4, 6, 36), "float16"), described((2, 2, 3, 24), "float16"))
    operands += (vector, vector, None, vector)
    settings = (("channels", 24), ("eps", 0.25), ("slope", 0.0), ("pool", True))
    (launch,) = execution.launches_of(activation.forward, operands, settings)
    kinds = {"u64": ctypes.c_uint64, "u32": ctypes.c_uint32, "f32": ctypes.c_float}
    seen = []

    @ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_int)
    def on_launch(grid, stream, parameters, pushed):
        # Read the arguments as the compiled kernel declares them.
        ptx = execution._compiled(execution.variant_of(launch), DEVICE).asm["ptx"]
        declared = re.findall(r"\.param \.(\w+)", re.search(r"\.entry.*?\)", ptx, re.S)[0])
        places = (ctypes.c_void_p * len(declared)).from_address(parameters)
        values = [kinds[k].from_address(at).value for k, at in zip(declared, places, strict=True)]
        seen.append([(ctypes.c_uint * 3).from_address(grid)[:], stream, pushed, values])

    hook = ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "on_launch")
    hook.value = ctypes.cast(on_launch, ctypes.c_void_p).value
    for base in (BASE, 2 * BASE):
        with xla_handler._device_of(STREAM) as device:
            addresses = [base + 4096 * slot for slot in range(len(operands))]
            execution.execute(activation.forward, operands, settings, addresses, device, STREAM)
    print(json.dumps({"launches": seen, "device": device, "torch": "torch._C" in sys.modules}))


if __name__ == "__main__":
    main()
