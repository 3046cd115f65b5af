"""The most int8 operations that the cores can do in a second, and those that a model needs."""

import math
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import onnx

from maskwell.runtime.cpu import usable_cores

_LOOP = r"""
#include <stdio.h>
#include <time.h>
int main(void) {
    struct timespec start, end;
    const long turns = 100000000;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (long i = 0; i < turns; i++)
        __asm__ volatile(".irp sum,0,1,2,3,4,5,6,7,8,9,10,11\n"
                         "vpdpbusd %%zmm14, %%zmm15, %%zmm\\sum\n.endr" :::);
    clock_gettime(CLOCK_MONOTONIC, &end);
    double seconds = end.tv_sec - start.tv_sec + 1e-9 * (end.tv_nsec - start.tv_nsec);
    printf("%f", turns * 12 * 128 / seconds);  // each multiplies 64 pairs and adds them
}
"""


def measure_peak() -> float:
    """Of a loop of AVX-512 VNNI instructions on registers, on every core at once."""
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "peak")
        subprocess.run(["cc", "-O2", "-xc", "-", "-o", program], input=_LOOP.encode(), check=True)

        def once() -> float:
            loops = [
                subprocess.Popen(program, stdout=subprocess.PIPE) for _ in range(usable_cores())
            ]
            return sum(float(each.communicate()[0]) for each in loops)

        return median(once() for _ in range(5))


def operations(graph: Path, lengths: Sequence[int]) -> int:
    """In the int8 products that are really computed for windows of these lengths."""
    tensors = onnx.load(graph, load_external_data=False).graph.initializer
    shortened = [x.name.removesuffix("key.smoothing") for x in tensors if "key.smoothing" in x.name]
    total = 0
    for tensor in (each for each in tensors if each.data_type == onnx.TensorProto.INT8):
        # A classifier's last layer has one row for each text, but for its keys and values.
        is_key_or_value = tensor.name.endswith(("key.weight", "value.weight"))
        has_one_row = tensor.name.startswith(tuple(shortened)) and not is_key_or_value
        total += 2 * math.prod(tensor.dims) * (len(lengths) if has_one_row else sum(lengths))
    return total
