"""What this machine should be able to do with the native kernels, by its own account."""

import os
from importlib.util import find_spec
from pathlib import Path

import pytest

_CPUINFO = Path("/proc/cpuinfo")
FLAGS = set(_CPUINFO.read_text().split()) if _CPUINFO.exists() else set()
IS_BUILT = find_spec("maskwell.runtime.native._kernels") is not None
_BY_FLAG = {
    "amx_int8": "native-amx",
    "avx512_vnni": "native-avx512-vnni",
    "avx_vnni": "native-avx-vnni",
    "avx512bw": "native-avx512",
    "avx2": "native-avx2",
}
#: The runner of an int8 version, unless one is asked for.
USUAL_RUNNER = next(
    (x for flag, x in _BY_FLAG.items() if IS_BUILT and flag in FLAGS), "onnxruntime"
)

CAN_RUN_KERNELS = (IS_BUILT and "avx2" in FLAGS) or bool(os.environ.get("CI"))
needs_kernels = pytest.mark.skipif(not CAN_RUN_KERNELS, reason="the kernels need gcc and AVX2")
