"""An encoder-decoder as a torch module. Type ids are languages here."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...architectures.ops import DecoderOps, Layer, source_linears
from ...checkpoints.config import Seq2SeqConfig
from ..model.encoder import PackedEncoder
from ..model.ops import Rows, TorchOps
from ..model.packing import Packed, Picked


@dataclass(kw_only=True)
class _WholeTextOps(TorchOps, DecoderOps[Rows]):
    source: Packed
    memory: Rows  # the encoder's output
    readable: Tensor  # [texts, 1, longest source]

    def attend_source(self, query: Rows, layer: Layer) -> Rows:
        key, value = self.linears(self.memory, source_linears(layer), None)
        return self._attend(query, key, value, layer, self.source, self.readable)


class Seq2Seq(PackedEncoder):
    config: Seq2SeqConfig

    def forward(self, source: Packed, fed: Packed, visible: Tensor, predicting: Tensor) -> Tensor:
        """Logits for the `predicting` rows of `fed`.

        `visible` is [texts, longest]: the source's tokens that the decoder may read.
        """
        decoder, longest = self.config.family.decoder, max(fed.lengths)
        earlier = torch.ones(1, longest, longest, dtype=torch.bool, device=visible.device).tril()
        ops = _WholeTextOps(
            *(decoder, self.find, self.training, fed, Picked(predicting, fed.grid), earlier),
            source=source,
            memory=Rows(self.states(source)[-1]),
            readable=visible[:, None],
        )
        return decoder.decode(ops, pick=True).values
