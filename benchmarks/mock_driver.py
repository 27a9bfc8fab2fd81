"""A CUDA driver that answers as an sm_90 card would, and runs nothing. It needs a C compiler."""

import re
import subprocess
from pathlib import Path

import triton

STREAM, DEVICE = 0x7F00_1234_5678, 3
# A test may set `on_launch`, to see each launch.
_ANSWERS = f"""
static int pushed;
void (*on_launch)(unsigned *grid, void *stream, void **parameters, int pushed);
struct config {{ unsigned grid[3], block[3], shared; void *stream; }};
int cuLaunchKernelEx(struct config *c, void *f, void **p) {{
  if (on_launch) on_launch(c->grid, c->stream, p, pushed);
  return 0; }}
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


def build(folder: Path) -> dict[str, str]:
    """Returns the environment variables with which a new process finds the driver."""
    sources = Path(triton.__file__).parent.glob("backends/nvidia/driver.*")
    names = set(re.findall(r"\bcu[A-Z]\w+", "".join(each.read_text() for each in sources)))
    names |= {f"{name}_v2" for name in names}
    names -= set(re.findall(r"int (cu\w+)", _ANSWERS))
    (folder / "mock.c").write_text(
        _ANSWERS + "".join(f"int {n}() {{ return 0; }}\n" for n in names)
    )
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["cc", *flags, "mock.c", "-o", "libcuda.so.1"], cwd=folder, check=True)
    (folder / "libcuda.so").symlink_to("libcuda.so.1")  # Triton 3.5 links by this name
    return dict.fromkeys(["LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH"], str(folder))
