"""What Dynamo traces of our modules: a call becomes one op, which runs the eager code when the graph does.

Only the results' shapes are worked out while tracing. `compiled` holds the op.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from tek.common.recipe import MMParams, QParams, Recipe
from tek.common.scheme import default_recipe, settings
from tek.pytorch.compiled import ops
from tek.pytorch.compiled.ops import end_forward
from tek.pytorch.compiled.site import Output, Site
from tek.pytorch.compiled.tape import ANCHOR
from tek.pytorch.device import current_arch
from tek.pytorch.handle import Addressable, Compilable
from tek.pytorch.mode import MODES, Mode, local, mode_key, run_while_tracing, untraced
from tek.pytorch.tensor.grouped_tensor import GroupedTensor
from tek.pytorch.tensor.storage import QuantizedTensorStorage
from tek.pytorch.traced_tensor import is_traceable

__all__ = ["INLINE", "UNTRACED", "Compilable", "Result", "compilable", "end_forward", "exporting", "key_of"]

_F = TypeVar("_F", bound=Callable[..., Any])
_is_compiling = torch.compiler.is_dynamo_compiling
# A graph that enters `autocast` itself holds only the mode's key, so the mode must outlive the cache that made it.
_traced_modes: set[Mode] = set()
_sites: dict[Any, Site] = {}
_OPAQUE = QuantizedTensorStorage, GroupedTensor
_CACHING = "is_first_microbatch"
_PARAMS = {kind: tuple(kind.__dataclass_fields__) for kind in (MMParams, QParams)}

#: In place of results: break the graph, or trace the function's own code.
UNTRACED, INLINE = "untraced", "inline"


class Result(NamedTuple):
    """A tensor that a call returns, on the device of its first tensor."""

    shape: Any
    dtype: torch.dtype
    smooth: bool = True  # whether it has a gradient
    saved: bool = False  # whether the backward pass reads it. If it does so unannounced, the graph gets a copy.
    frees_input: bool = False  # a promise that the backward pass does not read the call's first tensor


class _Exporting:
    on = False


#: Set by `export.onnx_export`.
exporting = _Exporting()


def _constant(value: Any) -> Any:
    """A setting as Dynamo can pass it out of the trace: with no dataclass, and no number that it made symbolic."""
    if type(value) in _PARAMS:
        return (type(value), *[_constant(getattr(value, name)) for name in _PARAMS[type(value)]])
    if isinstance(value, (int, float)) and not isinstance(value, bool):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    if callable(value):
        id(value)  # Dynamo then guards its identity. By itself it would confuse closures that share their code.
    return value


@run_while_tracing
def _key_of_constants(constants: tuple[Any, ...], group: Any, calibrating: bool) -> str:
    snapshot = tuple(value[0](*value[1:]) if isinstance(value, tuple) else value for value in constants)
    key = mode_key(snapshot or settings(default_recipe(current_arch())), group, calibrating)
    _traced_modes.add(MODES[key])
    return key


def key_of(recipe: Recipe | None, group: Any, calibrating: bool = False) -> str:
    """The key of a recipe's mode. Dynamo guards each setting as this reads it, so a changed recipe recompiles."""
    constants = () if recipe is None else (*[_constant(value) for value in settings(recipe)],)
    return _key_of_constants(constants, group, calibrating)


def undone_later(function: Callable[..., Any], *args: Any) -> Any:
    """Trace a change to Python state that will be undone in the same scope. A checkpoint would otherwise refuse it."""
    return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function, *args)


class _Inputs:
    """A call's arguments and its module's parameters, taken apart into the op's lists."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.handles: list[Tensor] = []
        self.numbers: list[int] = []
        self.parameters: list[tuple[int, tuple[str, ...], str]] = []
        self.foreign = self.quantized = self.hidden = self.trains_hidden = self.delays = False

    def encode(self, value: Any) -> tuple[str, Any]:
        """See `Site.arguments`."""
        if isinstance(value, _OPAQUE) and not is_traceable(value):
            self.quantized = True
            return "constant", None
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return "tensor", len(self.tensors) - 1
        if isinstance(value, Addressable):
            self.handles.append(value._handle.tensor)
            return "object", len(self.handles) - 1
        if isinstance(value, int) and not isinstance(value, bool):
            self.numbers.append(value)
            return "number", len(self.numbers) - 1
        if isinstance(value, dict):
            return "dict", (*[(key, self.encode(item)) for key, item in value.items()],)
        if isinstance(value, (tuple, list)):
            return "list" if isinstance(value, list) else "tuple", (*[self.encode(item) for item in value],)
        self.foreign = self.foreign or callable(value)
        return "constant", _constant(value)

    def add_parameters(self, module: Any, path: tuple[str, ...]) -> None:
        """Some are hidden from the graph: quantized ones, and weights whose gradients do not go back to autograd."""
        store = getattr(module, "wgrad_store", None)
        delays = store is not None and store.enabled
        diverted = module.weight_names if delays or (store is not None and module.fuse_wgrad_accumulation) else ()
        self.delays = self.delays or delays
        found = list(module._parameters.items())
        for name in module._operand_names() if isinstance(module, Compilable) else ():
            if name not in module._parameters and name in module.__dict__:
                found.append((name, getattr(module, name)))
        for name, parameter in found:
            if name in diverted or isinstance(parameter, _OPAQUE):
                self.hidden = True
                self.trains_hidden = self.trains_hidden or getattr(module, name).requires_grad
            elif parameter is not None:
                self.parameters.append((len(self.tensors), path, name))
                self.tensors.append(parameter)
        for name, child in module._modules.items():
            if child is not None:
                self.add_parameters(child, (*path, name))


def _in_checkpoint() -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer: Any = InstructionTranslator.current_tx().output.current_tracer
    while tracer is not None and "checkpoint" not in getattr(tracer.source_target, "__name__", ""):
        tracer = tracer.parent
    return tracer is not None


@run_while_tracing
def _untrack_quantized() -> None:
    """Dynamo takes a quantized weight for a plain object, and fails at any new module that holds a tracked one."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    effects: Any = InstructionTranslator.current_tx().output.side_effects
    for key, variable in list(effects.id_to_variable.items()):
        if isinstance(vars(variable).get("value"), _OPAQUE) and not effects.is_modified(variable):
            del effects.id_to_variable[key]


@run_while_tracing
def _site(function: Any, facts: tuple[Any, ...], results: Any, flags: tuple[bool, ...]) -> str:
    training, frees, delays, replayable = flags
    arguments, parameters, wanted, key, mixed = facts
    recomputes, custom = training and _in_checkpoint(), bool(key and MODES[key].scheme.factory)
    flags = training, frees and not recomputes, delays, recomputes, replayable and not (recomputes or custom)
    fields = function, arguments, parameters, wanted, tuple(map(Output._make, results)), key, mixed, *flags
    known = fields, repr(arguments)  # 1.0 equals True
    return (_sites.get(known) or _sites.setdefault(known, Site(*fields))).name


def _as_op(function: Any, results: Any, inputs: _Inputs, arguments: tuple[str, Any], replayable: bool) -> Any:
    single, tensors = isinstance(results, Result), [x.dequantize() if is_traceable(x) else x for x in inputs.tensors]
    given = [results] if single else [one for one in results if one is not None]
    training = torch.is_grad_enabled() and (inputs.trains_hidden or any([x.requires_grad for x in tensors]))  # noqa: C419
    if training and not any([x.requires_grad for x in tensors]):  # noqa: C419
        tensors.append(ANCHOR)
    wanted = [(index, x.dim(), x.dtype, x.device) for index, x in enumerate(tensors) if training and x.requires_grad]
    kind = "cuda" if tensors[0].is_cuda else "cpu"
    mixed = kind, torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    facts = arguments, tuple(inputs.parameters), tuple(wanted), local.autocast.key, mixed
    outputs = (*[(len(one.shape), one.dtype, one.smooth, one.saved) for one in given],)
    replayable = replayable and len(inputs.handles) == 1 and not (inputs.hidden or inputs.foreign)
    name = _site(function, facts, outputs, (training, given[0].frees_input, inputs.delays, replayable))
    sizes = [size for one in given for size in one.shape]
    made = list(ops.call(tensors, inputs.handles, inputs.numbers, sizes, name))
    return made[0] if single else (*[None if one is None else made.pop(0) for one in results],)


def compilable(
    results: Callable[..., Any], exported: Callable[..., Any] | None = None, replayable: bool = False
) -> Callable[[_F], _F]:
    """Have `torch.compile` take a function, or a method of a `Compilable`, as one op.

    Both arguments take the function's arguments. `results` gives a `Result`, a tuple of those and None, `INLINE`,
    `UNTRACED`, or a function of nothing to trace instead. It need check nothing, since the function will. `exported`
    stands in for the function in `onnx_export`.
    A method is `replayable` if it runs no user's code and changes nothing on the host: see `compiled.replay`.
    """

    def decorate(function: _F) -> _F:
        eager, names = untraced(function), list(inspect.signature(function).parameters)
        position = names.index(_CACHING) if _CACHING in names else len(names) + 2**16

        def call(*args: Any, **kwargs: Any) -> Any:
            if exporting.on:
                return (exported or function)(*args, **kwargs)
            if not _is_compiling():
                if args and isinstance(args[0], Compilable):
                    args[0].__dict__["forwarded_at_least_once"] = True
                return eager(*args, **kwargs)
            inputs, is_method = _Inputs(), len(args) > 0 and isinstance(args[0], Compilable)
            if is_method:
                list(args[0].modules())  # Dynamo must meet them before their weights: see `_untrack_quantized`
            arguments = inputs.encode((args, kwargs))
            promised = results(*args, **kwargs) if inputs.tensors and not inputs.quantized else UNTRACED
            if isinstance(promised, str):
                return (function if promised == INLINE else eager)(*args, **kwargs)
            if callable(promised):
                return promised()
            if is_method:
                inputs.add_parameters(args[0], ())
            if inputs.hidden:
                _untrack_quantized()
            caches = (args[position] if position < len(args) else kwargs.get(_CACHING)) is not None
            return _as_op(function, promised, inputs, arguments, replayable and not caches)

        # Dynamo keeps its graphs, and counts them against a limit, by code object.
        call.__code__ = call.__code__.replace(co_name=function.__qualname__.replace(".", "_"))
        return cast(_F, functools.wraps(function)(call))

    return decorate
