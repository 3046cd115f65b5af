"""Each model family's forward pass, written once against the operations in `ops`."""
