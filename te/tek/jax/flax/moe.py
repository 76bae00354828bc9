"""The mixture of experts as a module."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from tek.common.recipe import Recipe
from tek.jax import sharding
from tek.jax.ep import Ranks
from tek.jax.flax import checks
from tek.jax.flax.base import DEFAULT_KERNEL_INIT, TransformerEngineBase, labelled, parameter
from tek.jax.moe import moe
from tek.jax.router import ScoreFunction

#: Each expert's kernel starts as it would alone.
_EXPERT_INIT = nn.initializers.variance_scaling(1.0, "fan_in", "truncated_normal", batch_axis=0)


class _MoEBlock(TransformerEngineBase):
    """Holds the parameters and scaling state of `tek.jax.moe.moe`, and gives its three results.

    The expert axis is the `MeshResource`'s, as are the data-parallel axes unless they are given. `dtype` is the type of
    the parameters, and the recipe is `quantization_recipe` or else the active one.
    """

    num_experts: int = 8
    num_experts_per_tok: int = 2
    intermediate_size: int = 2048
    activation_type: str = "silu"
    score_function: ScoreFunction | str = "softmax"
    use_pre_softmax: bool = False
    num_groups: int | None = None
    group_topk: int | None = None
    scaling_factor: float = 1.0
    use_expert_routing_bias: bool = False
    aux_loss_coeff: float = 0.0
    gate_kernel_axes: tuple[str | None, ...] = ()
    wi_kernel_axes: tuple[str | None, ...] = ("exp", "embed", "mlp")
    wo_kernel_axes: tuple[str | None, ...] = ("exp", "mlp", "embed")
    input_axes: tuple[str | None, ...] = ()
    data_parallelism_axes: tuple[str, ...] = ()
    apply_topk_weights_early: bool = False
    recv_capacity_per_rank: int | None = None
    dtype: Any = jnp.float32
    kernel_init: Callable[..., Any] | None = None
    bias_init: Callable[..., Any] = nn.initializers.zeros
    expert_bias_init: Callable[..., Any] = nn.initializers.zeros
    use_ffn_bias: bool = False
    quantization_recipe: Recipe | None = None

    @nn.nowrap
    def _bias(self, name: str, shape: tuple[int, int], axes: tuple[str | None, ...]) -> jax.Array | None:
        init = labelled(self.bias_init, (axes[0], axes[-1])) if axes else self.bias_init
        return self.param(name, init, shape, self.dtype) if self.use_ffn_bias else None

    @nn.compact
    def __call__(self, inputs: jax.Array) -> tuple[jax.Array, jax.Array | None, jax.Array]:
        inputs, roles = checks.floats("inputs", inputs), sharding.global_mesh_resource()
        data = self.data_parallelism_axes or sharding.axis_names(roles.dp_resource, roles.fsdp_resource)
        ranks, experts = Ranks.of(data, roles.ep_resource), checks.size("num_experts", self.num_experts)
        held = ranks.local_experts(experts) if ranks.inside else experts
        hidden, width = inputs.shape[-1], checks.size("intermediate_size", self.intermediate_size)
        init, routed = self.kernel_init or _EXPERT_INIT, self.use_expert_routing_bias
        first, second = (
            self.generate_quantizer_set(postfix, fp8_recipe=self.quantization_recipe, n_groups=held)
            for postfix in ("_0", "_1")
        )
        return moe(
            inputs,
            parameter(
                self, "gate_kernel", self.kernel_init or DEFAULT_KERNEL_INIT, (hidden, experts), "gate_kernel_axes"
            ),
            parameter(self, "wi", init, (held, hidden, 2 * width), "wi_kernel_axes"),
            parameter(self, "wo", init, (held, width, hidden), "wo_kernel_axes"),
            self._bias("wi_0_bias", (held, width), self.wi_kernel_axes),
            self._bias("wi_1_bias", (held, width), self.wi_kernel_axes),
            self._bias("wo_bias", (held, hidden), self.wo_kernel_axes),
            # Its updates are far smaller than a step of BF16.
            self.param("expert_bias", self.expert_bias_init, (experts,), jnp.float32) if routed else None,
            quantizer_sets=(first, second),
            ep_axis=roles.ep_resource,
            data_parallelism_axes=data,
            **{name: getattr(self, name) for name in _PASSED_ON},
        )


_PASSED_ON = (
    *("num_experts", "num_experts_per_tok", "activation_type", "score_function", "use_pre_softmax", "num_groups"),
    *("group_topk", "scaling_factor", "aux_loss_coeff", "apply_topk_weights_early", "recv_capacity_per_rank"),
    *("input_axes", "gate_kernel_axes", "wi_kernel_axes", "wo_kernel_axes", "dtype"),
)
