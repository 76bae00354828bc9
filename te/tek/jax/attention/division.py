"""How attention divides over a mesh: by the batch, the heads and a context's tokens. The rest is gathered."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule
from jax.sharding import PartitionSpec

from tek.jax.attention.settings import Context, Named
from tek.jax.sharding import axis_names, get_padded_spec

#: The roles of dimensions: b is the batch, s and h the queries' tokens and heads, and t and g those of the keys.
#: Any other array is like a bias.
_ROLES = {
    **dict.fromkeys(("q", "out", "dq", "dout", "q_rounded"), "bsh."),
    **dict.fromkeys(("k", "v", "dk", "dv", "k_rounded", "v_rounded"), "btg."),
    **dict.fromkeys(("lse", "top", "dsink"), "bhs"),
    **dict.fromkeys((f"{kind}_{side}" for kind in ("ids", "starts", "lengths") for side in ("q", "kv")), "b."),
    "sink": "h",
    "seed": ".",
    "origin": ".",
}
#: The mesh axes that divide each role.
Division = dict[str, tuple[str, ...]]


class Layout:
    """The roles of the dimensions of a call's arrays. Each dimension that `vmap` has added is a role of its own."""

    def __init__(self, arrays: Mapping[str, Any], context: Context | None = None) -> None:
        self.context_axes = context.axes if context and not context.manual else ()
        q, k = arrays["q"].shape, arrays["k"].shape
        mapped = [f"m{axis}" for axis in range(len(q) - 4)]
        self.sizes = dict(zip(mapped, q, strict=False)) | {"b": q[-4], "h": q[-2], "g": k[-2]}
        self.sizes |= {"s": q[-3], "t": k[-3]} if self.context_axes else {}
        self.shapes = {name: tuple(x.shape) for name, x in arrays.items()}
        self.roles = {
            name: [
                role if self.sizes.get(role) == size else "."
                for role, size in zip([*mapped, *_ROLES.get(name, "bh..")], shape, strict=False)
            ]
            for name, shape in self.shapes.items()
        }

    def division(self, sharding: Any, typed: bool = False) -> Division:
        """What can be kept of q's sharding. If there are more shards than key heads, each shard has all of those.

        If it is `typed`, it is that of q's type, which names only explicit axes.
        """
        entries = get_padded_spec(getattr(sharding, "spec", None), len(self.shapes["q"]))
        tokens = tuple(axis for axis in self.context_axes if not typed or axis in sharding.mesh.explicit_axes)
        division, groups = dict.fromkeys("st" if tokens else "", tokens), self.sizes["g"]
        for role, axes in zip(self.roles["q"], map(axis_names, entries), strict=True):
            if role in ".s" or set(axes) & set(self.context_axes):
                continue
            count = math.prod(sharding.mesh.shape[axis] for axis in axes)
            if self.sizes[role] % count or (role == "h" and groups % count and count % groups):
                continue
            division |= dict.fromkeys("hg" if role == "h" and not groups % count else [role], axes)
        return division

    def specs(self, division: Division) -> dict[str, PartitionSpec]:
        return {
            name: PartitionSpec(*(division.get(role) or None for role in roles)) for name, roles in self.roles.items()
        }

    def rule(self, operands: list[str], results: list[str]) -> SdyShardingRule:
        """Tell Shardy which dimensions go together.

        Fewer key heads than query heads are left unrelated to those. Shardy would divide them over a part of a mesh
        axis that is longer than they are, which `custom_partitioning` cannot express.
        """
        factors = {role: role for role in self.sizes} | ({"g": "h"} if self.sizes["g"] == self.sizes["h"] else {})

        def mapping(name: str) -> ArrayMapping:
            return ArrayMapping(*(factors.get(role, f"{name}_{axis}") for axis, role in enumerate(self.roles[name])))

        return SdyShardingRule(tuple(map(mapping, operands)), tuple(map(mapping, results)))

    def on_shard(self, division: Division, attend: Callable[[Named], Named], inputs: Named) -> Named:
        """One shard's part. Only the gradients of arrays that shards share cross between them."""
        q, groups, inputs = inputs["q"], self.sizes["g"], dict(inputs)
        batch, head = (
            lax.axis_index(division[role]) * size if division.get(role) else 0
            for role, size in (("b", q.shape[-4]), ("h", q.shape[-2]))
        )
        if "seed" in inputs:  # so that dropout draws what it would on one device
            inputs["origin"] = jnp.broadcast_to(jnp.array([batch, head], jnp.int32), inputs["seed"].shape)
        shared_keys = "h" in division and "g" not in division
        own, member = divmod(head, self.sizes["h"] // groups)
        if shared_keys:
            inputs |= {name: lax.dynamic_slice_in_dim(inputs[name], own, 1, -2) for name in "kv"}
        results = attend(inputs)
        for name, x in results.items():
            copied = name.endswith("_rounded")  # every shard of a group has the same
            if name == "dbias":
                results[name] = lax.psum(x, axis_names(*(division.get(r) for r in "bh" if r not in self.roles[name])))
            elif shared_keys and "g" in self.roles[name] and not (copied and groups == 1):
                wanted = (jnp.arange(groups) == own) & (member == 0 if copied else True)
                results[name] = lax.psum(
                    jnp.where(lax.expand_dims(wanted, [*range(x.ndim - 2), -1]), x, 0), division["h"]
                )
        return results
