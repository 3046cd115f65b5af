"""Changing a saved checkpoint, as other tools and careless saving do."""

import json

from safetensors.numpy import load_file, save_file

from maskwell.checkpoints.checkpoint import open_checkpoint


def edit_json(path, **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(content | changes))


def edit_weights(folder, change, file="model.safetensors"):
    save_file(change(load_file(folder / file)), folder / file, {"format": "pt"})


def notes_on(folder, *options):
    return "\n".join(open_checkpoint(str(folder), *options).notes)
