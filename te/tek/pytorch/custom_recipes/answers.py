"""What a module has been told by the factory of a `CustomRecipe`."""

from collections.abc import Callable, Sequence
from typing import Any

from tek.common.roles import DelayedScalingRequest, QuantizerRole
from tek.pytorch.extra_state import WIDTHS
from tek.pytorch.tensor import Quantizer

_TENSOR_TYPES = {"fwd": ("input", "weight", "output"), "bwd": ("grad_output", "grad_input")}


def linear_roles(name: str | None, fwd: bool, gemms: int) -> list[QuantizerRole]:
    """The roles of one direction's slots. The GEMMs of a module that has several are "fc1", "fc2" and so on."""
    names = [name or ""] if gemms == 1 else [f"{name or ''}.fc{1 + gemm}".lstrip(".") for gemm in range(gemms)]
    return [QuantizerRole("linear", kind, each) for each in names for kind in _TENSOR_TYPES["fwd" if fwd else "bwd"]]


class Answers:
    """The factory is asked once for each slot, when that is first used, so a quantizer may keep state."""

    def __init__(self, factory: Callable[..., Any], roles: Callable[[bool, int], Sequence[Any]], gemms: int) -> None:
        self.factory = factory
        self._roles = {side: list(roles(side == "fwd", width * gemms)) for side, width in WIDTHS.items()}
        for side, found in self._roles.items():
            if len(found) != WIDTHS[side] * gemms:
                raise ValueError(f"get_quantizer_roles gave {len(found)} roles; accepted: {WIDTHS[side] * gemms}")
        self._given: dict[tuple[str, int], Quantizer | DelayedScalingRequest] = {}

    def get(self, side: str, column: int) -> Quantizer | DelayedScalingRequest:
        if (side, column) not in self._given:
            self._given[side, column] = self._ask(self._roles[side][column])
        return self._given[side, column]

    def _ask(self, role: QuantizerRole | None) -> Quantizer | DelayedScalingRequest:
        answer = self.factory(role)
        if not isinstance(answer, Quantizer | DelayedScalingRequest):
            raise (ValueError if answer is None else TypeError)(  # as in TE
                f"qfactory gave {answer!r} for {role}; accepted: a Quantizer (an IdentityQuantizer for high precision) "
                "or a DelayedScalingRequest"
            )
        requests = [other for other in self._given.values() if isinstance(other, DelayedScalingRequest)]
        if isinstance(answer, DelayedScalingRequest) and requests and answer != requests[0]:
            raise ValueError(
                f"qfactory gave {answer} for {role}; accepted, as a module's tensors share one history: {requests[0]}"
            )
        return answer
