"""What `torch.distributed.checkpoint` needs in order to load scaling state into a model that has not run yet."""

from typing import Any

from torch import Tensor
from torch.distributed.checkpoint import DefaultLoadPlanner, Metadata


class LoadPlanner(DefaultLoadPlanner):
    """Gives each `_extra_state` the length that was saved. torch's planner refuses a new module's empty one."""

    def set_up_planner(
        self, state_dict: dict[str, Any], metadata: Metadata | None = None, is_coordinator: bool = False
    ) -> None:
        super().set_up_planner(state_dict, metadata, is_coordinator)
        for key, saved in metadata.state_dict_metadata.items() if metadata else ():
            if key.endswith("_extra_state") and type(payload := self.state_dict.get(key)) is Tensor:
                payload.resize_(getattr(saved, "size", payload.shape))
