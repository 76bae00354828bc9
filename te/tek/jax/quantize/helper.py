"""The recipe that is active while tracing, and what the GPU has in hardware."""

import contextlib
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from tek.common import recipe as recipes
from tek.common import scheme
from tek.common.recipe import Recipe
from tek.jax import cuda
from tek.jax.gemm import why_emulated
from tek.jax.quantize.scaling_modes import ScalingMode
from tek.jax.sharding import MeshResource, global_mesh_resource, global_shard_guard

NVTE_FP8_COLLECTION_NAME = "fp8_metas"

# A JAX context, not a plain thread-local: `jit`, `remat` and `scan` key their traces by it, so none reuses the trace of
# another recipe.
_settings = jax.make_user_context(None)
_state = threading.local()


def get_global_quantize_recipe() -> Recipe | None:
    """The recipe of the innermost `autocast`, or None where quantization is off."""
    return getattr(_state, "recipe", None)


@contextlib.contextmanager
def autocast(
    enabled: bool = False, recipe: Recipe | None = None, mesh_resource: MeshResource | None = None
) -> Iterator[None]:
    """Quantize the Flax layers that are traced inside, by `recipe` (by default `DelayedScaling()`).

    Wrap both `init` and `apply`. Without a `mesh_resource`, the enclosing one stays.
    """
    if enabled not in (False, True):
        raise TypeError(f"enabled is {enabled!r}; accepted: True or False")
    active = (recipes.DelayedScaling() if recipe is None else recipe) if enabled else None
    resolved: Any = None
    if isinstance(active, recipes.CustomRecipe):
        resolved = active.qfactory, active.backward_override, active.fp8_dpa, active.fp8_mha
    elif active is not None:
        resolved = scheme.resolve(active), getattr(active, "fp8_dpa", False), getattr(active, "fp8_mha", False)
    with global_shard_guard(global_mesh_resource() if mesh_resource is None else mesh_resource), _settings(resolved):
        before, _state.recipe = get_global_quantize_recipe(), active
        try:
            yield
        finally:
            _state.recipe = before


def fp8_autocast(
    enabled: bool = False, fp8_recipe: Recipe | None = None, mesh_resource: MeshResource | None = None
) -> contextlib.AbstractContextManager[None]:
    """The old spelling of `autocast`."""
    warnings.warn("fp8_autocast is deprecated: use autocast(enabled=..., recipe=...)", DeprecationWarning, stacklevel=2)
    return autocast(enabled, fp8_recipe, mesh_resource)


def update_collections(new: Mapping[str, Any], original: Mapping[str, Any]) -> Any:
    """`original` with whole collections replaced by those of `new`. A `FrozenDict` stays one."""
    for name, value in (("new", new), ("original", original)):
        if not isinstance(value, Mapping):
            raise TypeError(f"{name} is a {type(value).__name__}; accepted: a dict or a FrozenDict")
    kind: Any = type(original)
    return kind({**original, **new})


def is_scaling_mode_supported(
    scaling_mode: ScalingMode = ScalingMode.NO_SCALING, gpu_id: int | None = None
) -> tuple[bool, str]:
    """Whether JAX multiplies this mode in hardware, and if not, why. Every mode runs regardless, emulated."""
    if not isinstance(scaling_mode, ScalingMode):
        raise TypeError(f"scaling_mode is {scaling_mode!r}; accepted: a ScalingMode")
    spec = scaling_mode.spec
    reason = "" if spec is None else why_emulated(spec.scaling, cuda.architecture(gpu_id or 0))
    return not reason, reason


def is_fp8_available(
    scaling_mode: ScalingMode = ScalingMode.DELAYED_TENSOR_SCALING, gpu_id: int | None = None
) -> tuple[bool, str]:
    return is_scaling_mode_supported(scaling_mode, gpu_id)


def get_supported_quantization_recipes() -> list[Recipe]:
    """The recipes that this GPU multiplies in hardware, with default options."""
    kinds = recipes.DelayedScaling, recipes.Float8CurrentScaling, recipes.MXFP8BlockScaling, recipes.NVFP4BlockScaling
    defaults: list[Recipe] = [kind() for kind in kinds]
    return [recipe for recipe in defaults if is_scaling_mode_supported(ScalingMode.of(scheme.resolve(recipe).x))[0]]
