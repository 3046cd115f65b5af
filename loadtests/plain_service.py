"""The HTTP peer: a transformers pipeline in a BentoML service, with BentoML's batching on."""

import os
from typing import Any

import bentoml


@bentoml.service
class Plain:
    def __init__(self) -> None:
        from transformers import pipeline

        self.pipeline = pipeline("text-classification", os.environ["PEER_SOURCE"], device="cpu")

    @bentoml.api(batchable=True, max_batch_size=int(os.environ["PEER_BATCH_SIZE"]))
    def classify(self, inputs: list[str]) -> list[dict[str, Any]]:
        return self.pipeline(inputs, batch_size=len(inputs))
