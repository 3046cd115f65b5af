"""What follows an encoder."""

from typing import Literal

Head = Literal["text", "choice", "token", "span", "tagger", "features", "mask", "decoder"]
POOLED_HEADS = ("text", "choice")  # these give a row per text
PICKING_HEADS = (*POOLED_HEADS, "mask")  # and so does this, from the token that it fills
