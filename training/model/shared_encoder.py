"""Several tasks' heads on one encoder."""

from collections.abc import Iterable

from torch import Tensor, nn

from .packing import Packed
from .task_model import TaskModel


class SharedEncoder(nn.Module):
    """Each member stays a whole model, which is scored and saved as if it had trained alone."""

    def __init__(self, members: Iterable[TaskModel]) -> None:
        super().__init__()
        self.members = nn.ModuleList()
        shared: dict[str, nn.Module] = {}
        for member in members:
            encoder = member.pretrained.base_model
            for name, part in list(encoder.named_children()):
                if name != "pooler":  # it belongs to the head
                    setattr(encoder, name, shared.setdefault(name, part))
            self.members.append(member)
        in_encoder = {id(weight) for part in shared.values() for weight in part.parameters()}
        self._head_weights = [each for each in self.parameters() if id(each) not in in_encoder]

    def forward(self, member: int, batch: Packed) -> Tensor:
        logits: Tensor = self.members[member](batch)
        # Processes wait for a gradient of every weight, so the idle heads get one of zero.
        return logits + 0 * sum(weight.sum() for weight in self._head_weights)
