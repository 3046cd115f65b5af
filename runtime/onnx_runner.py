"""The runner that executes a padding-free graph on ONNX Runtime's CPU provider."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..tasks.tokens import Floats, Ids, Window
from .layout import INPUT_NAMES, OUTPUT_NAME


def open_session(graph: Path, threads: int) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, on import
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.enable_mem_pattern = False  # it keeps a plan per input shape, and ours all differ
    options.log_severity_level = 4  # failures reach the caller as exceptions
    # Otherwise an idle model's threads spin, on cores that the next model needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(str(graph), options, providers=["CPUExecutionProvider"])


def pack(windows: Sequence[Window]) -> dict[str, Ids]:
    tensors = (
        np.concatenate([window.ids for window in windows]),
        np.concatenate([window.type_ids for window in windows]),
        np.concatenate([np.arange(len(window)) for window in windows]),
        np.array([len(window) for window in windows], np.int64),
    )
    return dict(zip(INPUT_NAMES, tensors, strict=True))


class OnnxRunner:
    name = "onnxruntime"

    def __init__(self, graph: Path, threads: int) -> None:
        self._session = open_session(graph, threads)

    def run(self, windows: Sequence[Window]) -> list[Floats]:
        inputs = pack(windows)
        [logits] = self._session.run([OUTPUT_NAME], inputs)
        if len(logits) == len(windows):
            return list(logits[:, None])
        return np.split(logits, np.cumsum(inputs["lengths"][:-1]))
