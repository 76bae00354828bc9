"""The parent of modules that are made of other modules of ours."""

from typing import Any

import torch

from tek.pytorch.attention.context_parallel.context import context_of
from tek.pytorch.attention.dot_product_attention import DotProductAttention
from tek.pytorch.constants import CPLoadBalancingStrategy
from tek.pytorch.handle import Compilable
from tek.pytorch.module.base import unobserved
from tek.pytorch.module.weighted import WeightedModule
from tek.pytorch.parallel.tensor import SharedByCopies
from tek.pytorch.traced import exporting

_is_compiling = torch.compiler.is_dynamo_compiling


def fusible(module: torch.nn.Module, kind: type) -> bool:
    """Whether a block may fuse across a child. A tracer that has entered the block must see each child's `forward`."""
    return not (_is_compiling() or exporting.on) and unobserved(module, kind)


def all_ours(module: torch.nn.Module) -> bool:
    """Whether no user's code runs inside a block. If any does, the compiler traces it, and takes each child alone."""
    for child in module._modules.values():
        if child is not None:
            if not (type(child).__module__.startswith("tek.") and unobserved(child, type(child)) and all_ours(child)):
                return False
    return True


class Block(Compilable):
    """Hands each of these calls on to the modules inside."""

    def _weighted(self) -> list[WeightedModule]:
        return [module for module in self.modules() if isinstance(module, WeightedModule)]

    def fast_setattr(self, name: str, value: Any) -> None:
        """Set an attribute that is no parameter, buffer or module."""
        self.__dict__[name] = value

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        for module in self.modules():
            if isinstance(module, WeightedModule | DotProductAttention):
                module.set_tensor_parallel_group(tp_group)

    def set_context_parallel_group(
        self,
        cp_group: Any,
        cp_global_ranks: list[int] | None,
        cp_stream: Any,
        cp_comm_type: str = "p2p",
        load_balancing_strategy: CPLoadBalancingStrategy = CPLoadBalancingStrategy.DUAL_CHUNK_SWAP,
    ) -> None:
        context = context_of(cp_group, cp_comm_type, load_balancing_strategy)
        groups = [group for group in context.groups if group.size() > 1]
        for module in self.modules():
            if isinstance(module, DotProductAttention):
                module.set_context_parallel_group(
                    cp_group, cp_global_ranks, cp_stream, cp_comm_type, load_balancing_strategy
                )
            elif isinstance(module, WeightedModule) and [held.group for held in module._token_groups] != groups:
                module._token_groups = tuple(map(SharedByCopies, groups))
                module._state.forget()
