"""The parent of modules that are made of other modules of ours."""

from typing import Any

import torch

from tek.pytorch.attention.dot_product_attention import DotProductAttention
from tek.pytorch.constants import CPLoadBalancingStrategy
from tek.pytorch.module.weighted import WeightedModule


class Block(torch.nn.Module):
    """Hands each of these calls on to the modules inside."""

    def _weighted(self) -> list[WeightedModule]:
        return [module for module in self.modules() if isinstance(module, WeightedModule)]

    def fast_setattr(self, name: str, value: Any) -> None:
        """Set an attribute that is no parameter, buffer or module."""
        self.__dict__[name] = value

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        for module in self._weighted():
            module.set_tensor_parallel_group(tp_group)

    def set_context_parallel_group(
        self,
        cp_group: Any,
        cp_global_ranks: list[int] | None,
        cp_stream: Any,
        cp_comm_type: str = "p2p",
        load_balancing_strategy: CPLoadBalancingStrategy = CPLoadBalancingStrategy.DUAL_CHUNK_SWAP,
    ) -> None:
        for module in self.modules():
            if isinstance(module, DotProductAttention):
                module.set_context_parallel_group(
                    cp_group, cp_global_ranks, cp_stream, cp_comm_type, load_balancing_strategy
                )
