"""Run as a program: a launch through Triton's real launcher, into a mock of the CUDA driver.

`build` makes the mock. It answers as an sm_90 card would, and hands each launch to Python.
"""

import ctypes
import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import triton

STREAM, DEVICE, BASE = 0x7F00_1234_5678, 3, 0x7E00_0000_0000
_ANSWERS = f"""
static int pushed;
void (*on_launch)(unsigned *grid, void *stream, void **parameters, int pushed);
struct config {{ unsigned grid[3], block[3], shared; void *stream; }};
int cuLaunchKernelEx(struct config *c, void *f, void **p) {{
  on_launch(c->grid, c->stream, p, pushed); return 0; }}
int cuDeviceGetAttribute(int *v, int which) {{
  *v = which == 75 ? 9 : which == 76 ? 0 : 232448; return 0; }}
int cuFuncGetAttribute(int *v, int which) {{ *v = which == 0 ? 1024 : 0; return 0; }}
int cuDeviceGetCount(int *v) {{ *v = 4; return 0; }}
int cuCtxGetDevice(int *v) {{ *v = pushed ? {DEVICE} : 0; return 0; }}
int cuCtxGetCurrent(void **v) {{ *v = &pushed; return 0; }}
int cuModuleLoadData(void **v) {{ *v = &pushed; return 0; }}
int cuModuleGetFunction(void **v) {{ *v = &pushed; return 0; }}
int cuStreamGetCtx(long stream, void **v) {{ *v = &pushed; return stream != {STREAM}; }}
int cuCtxPushCurrent_v2(void *context) {{ pushed++; return context != &pushed; }}
int cuCtxPopCurrent_v2() {{ pushed--; return 0; }}
"""


def build(folder):
    sources = Path(triton.__file__).parent.glob("backends/nvidia/driver.*")
    names = set(re.findall(r"\bcu[A-Z]\w+", "".join(each.read_text() for each in sources)))
    names |= {f"{name}_v2" for name in names}
    names -= set(re.findall(r"int (cu\w+)", _ANSWERS))
    (folder / "mock.c").write_text(
        _ANSWERS + "".join(f"int {n}() {{ return 0; }}\n" for n in names)
    )
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["cc", *flags, "mock.c", "-o", "libcuda.so.1"], cwd=folder, check=True)


def main():
    from slimskip.backends.kernels import activation, execution, selection, xla_handler
    from tests.kernel_tools import described

    if selection.version_of(triton) < (3, 8):  # it asks torch for the device
        sys.modules["torch"] = torch = mock.MagicMock()
        torch.version.hip = None
        torch.cuda.current_device.return_value = DEVICE
        torch.cuda.get_device_capability.return_value = (9, 0)
    vector = described((24,), "float32")
    operands = (described((2, 4, 6, 36), "float16"), described((2, 2, 3, 24), "float16"))
    operands += (vector, vector, None, vector)
    settings = (("channels", 24), ("eps", 0.25), ("slope", 0.0), ("pool", True))
    (launch,) = execution.plan(activation.forward, operands, settings)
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
