"""config.pbtxt, the file that makes a model's folder a Triton model."""

from ..runtime.layout import INPUT_NAMES, OUTPUT_NAME


def triton_config() -> str:
    """The same for every task and version, so a new version never has to change it.

    Texts lie end to end, with no batch axis: hence a `max_batch_size` of 0. Without a `name`,
    Triton takes the folder's, so a model can be renamed or copied.
    """
    lines = [
        'backend: "onnxruntime"',
        "max_batch_size: 0",
        *(f'input {{ name: "{name}" data_type: TYPE_INT64 dims: [-1] }}' for name in INPUT_NAMES),
        f'output {{ name: "{OUTPUT_NAME}" data_type: TYPE_FP32 dims: [-1, -1] }}',
        "instance_group { kind: KIND_CPU }",
    ]
    return "\n".join(lines) + "\n"
