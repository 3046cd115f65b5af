"""A model version that runs in Triton: calls to it, and a watch on whether it is there."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import grpc
import numpy as np
from numpy.typing import NDArray
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype, triton_to_np_dtype

from ..tasks.errors import MaskwellError
from ..tasks.tokens import Floats, Window
from .errors import ModelError, OverloadedError
from .layout import OPTIONS_INPUT, OUTPUT_NAME, PADDED_INPUTS
from .onnx_runner import pack, split_logits
from .padding import PaddedRunner
from .runner import Runner

Tensors = Mapping[str, NDArray[Any]]

_WATCH_EVERY_S = 0.5
_SILENT_S = 5  # after this, Triton counts as down, and calls in flight are failed


class Connection:
    """tritonclient's own client has one stream at a time, so its gRPC stub is used directly."""

    name = "triton"

    def __init__(self, url: str, model: str, version: int) -> None:
        unlimited = [(f"grpc.max_{way}_message_length", -1) for way in ("send", "receive")]
        # With a pool of its own, a new channel does not inherit an old one's wait to reconnect.
        self._channel = grpc.insecure_channel(
            url.removeprefix("grpc://"), [*unlimited, ("grpc.use_local_subchannel_pool", 1)]
        )
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._url, self._model, self._version = url, model, str(version)
        self._inputs: set[str] = set()

    def check(self) -> None:
        which = {"name": self._model, "version": self._version}
        with self.explaining():
            if not self._stub.ModelReady(service_pb2.ModelReadyRequest(**which), _SILENT_S).ready:
                raise ModelError(
                    f"Triton at {self._url} has not loaded {self._model} version {self._version}; "
                    "give it the same repository, and read its log"
                )
            if not self._inputs:
                found = self._stub.ModelMetadata(
                    service_pb2.ModelMetadataRequest(**which), _SILENT_S
                )
                self._inputs = {each.name for each in found.inputs}

    def run(self, windows: Sequence[Window]) -> list[Floats]:
        if self._inputs == set(PADDED_INPUTS):
            return PaddedRunner(self.name, self._logits).run(windows)
        if OPTIONS_INPUT in self._inputs:
            [reply] = self.replies(self.start(windows, "null"))
            return list(reply[OUTPUT_NAME].reshape(len(windows), -1, reply[OUTPUT_NAME].shape[1]))
        return split_logits(self._logits(pack(windows)), windows)

    def start(self, windows: Sequence[Window], options: str) -> Any:
        """A call to a generation model, which can be cancelled."""
        inputs: dict[str, NDArray[Any]] = {**pack(windows)}
        inputs[OPTIONS_INPUT] = np.frombuffer(options.encode(), np.uint8)
        with self.explaining():
            return self._stub.ModelStreamInfer(iter([self._request(inputs)]))

    def replies(self, call: Any) -> Iterator[Tensors]:
        with self.explaining():
            for message in call:
                if cause := message.error_message:  # a stream carries no status code
                    kind, _, rest = cause.partition(": ")
                    is_full = kind == OverloadedError.__name__
                    raise (
                        OverloadedError(rest) if is_full else ModelError(f"Triton failed: {cause}")
                    )
                if message.infer_response.outputs:
                    yield _tensors(message.infer_response)

    def close(self) -> None:
        self._channel.close()

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except (grpc.RpcError, ValueError) as error:  # the latter on a closed channel
            cause = error.details() if isinstance(error, grpc.Call) else error
            raise ModelError(f"Triton at {self._url} failed ({cause}); retry shortly") from None

    def _logits(self, inputs: Tensors) -> Floats:
        with self.explaining():
            return _tensors(self._stub.ModelInfer(self._request(inputs)))[OUTPUT_NAME]

    def _request(self, inputs: Tensors) -> Any:
        request = service_pb2.ModelInferRequest(model_name=self._model, model_version=self._version)
        for name, array in inputs.items():
            request.inputs.add(
                name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape
            )
            request.raw_input_contents.append(array.tobytes())
        return request


def _tensors(response: Any) -> Tensors:
    return {
        each.name: np.frombuffer(raw, triton_to_np_dtype(each.datatype)).reshape(each.shape).copy()
        for each, raw in zip(response.outputs, response.raw_output_contents, strict=True)
    }


class TritonRunner:
    """It serves only while Triton answers, and only after `verify` has passed on the connection."""

    name = "triton"

    def __init__(
        self, url: str, model: str, version: int, verify: Callable[[Runner], None]
    ) -> None:
        self._connect = partial(Connection, url, model, version)
        self._verify = verify
        self._connection: Connection | None = None
        self.problem: str | None = f"Triton at {url} has not been reached yet; retry shortly"
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="maskwell-triton", daemon=True).start()

    @property
    def connection(self) -> Connection:
        if not (connection := self._connection):
            raise ModelError(self.problem)
        return connection

    def run(self, windows: Sequence[Window]) -> list[Floats]:
        return self.connection.run(windows)

    def close(self) -> None:
        self._closed.set()
        if connection := self._connection:
            connection.close()

    def _watch(self) -> None:
        while not self._closed.is_set():
            connection = self._connect()
            try:
                connection.check()
                # A Triton that freezes now would hold this thread, so the check has a limit too.
                limit = threading.Timer(12 * _SILENT_S, connection.close)
                limit.daemon = True
                limit.start()
                try:
                    self._verify(connection)
                finally:
                    limit.cancel()
                self._connection, self.problem = connection, None
                while not self._closed.wait(_WATCH_EVERY_S):
                    connection.check()
            except Exception as error:
                is_ours = isinstance(error, MaskwellError)
                self.problem = str(error) if is_ours else f"Triton has another model ({error!r})"
            self._connection = None
            connection.close()
            self._closed.wait(_WATCH_EVERY_S)
