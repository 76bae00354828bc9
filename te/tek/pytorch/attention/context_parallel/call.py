"""A call of `DotProductAttention` on one rank's share of the sequences."""

import math
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from tek.pytorch.attention import backends
from tek.pytorch.attention.call import Call
from tek.pytorch.attention.context_parallel import dealing, exchange, ring
from tek.pytorch.attention.context_parallel.context import Context
from tek.pytorch.attention.context_parallel.pairs import ALIBI, Pair, Planner, Span, spans_of
from tek.pytorch.attention.problem import NAMES, OFFSETS, Inputs, Operands, describe
from tek.pytorch.attention.settings import Settings
from tek.pytorch.compiled.recorder import recorder
from tek.pytorch.parallel import comm

_SIDES = "q", "kv"
_OVER_SCORES = "bias", "mask"


def _refuse(name: str, accepted: str = "None") -> NoReturn:
    raise NotImplementedError(f"{name} is given; accepted with context parallelism: {accepted}")


class ShardedCall(Call):
    """Lengths are those of the whole sequences. A bias or a mask has this rank's queries, and all the keys in order."""

    aligned = True  # see `Planner`

    def __init__(self, settings: Settings, layers: Any, heads: Any, context: Context, place: tuple[str, int]) -> None:
        super().__init__(settings, layers, heads)
        self.context, (self.attention_type, self.layer_number) = context, place
        if context.heads is not None and heads[0] % (ranks := context.heads.size()):
            raise ValueError(f"query_layer has {heads[0]} heads; accepted with a2a: a multiple of its {ranks} ranks")
        for name, tokens in zip(NAMES, self.operands.tokens, strict=False):
            context.check_tokens(name, tokens)

    @property
    def scores(self) -> tuple[int | None, ...]:
        *rest, keys = super().scores
        return *rest, keys and keys * self.context.size

    def add_mask(self, mask: Any, offsets: Any, longest_q: Any, longest_kv: Any, cache: Any) -> None:
        own, context = self.operands, self.context
        if cache is not None:
            _refuse("inference_params")
        if own.layout != "thd" and "padding" in self.settings.mask_type and (offsets[0] is None or offsets[1] is None):
            _refuse("a padding mask", "cu_seqlens_q and cu_seqlens_kv of the whole sequences instead")
        if own.layout != "thd" and "padding" not in self.settings.mask_type:
            super().add_mask(mask, offsets, longest_q, longest_kv, None)
        else:
            axis = int(own.layout == "bshd")
            whole = (torch.Size((*x[:axis], x[axis] * context.size, *x[axis + 1 :])) for x in own.shapes)
            self.operands = replace(own, shapes=tuple(whole))
            super().add_mask(mask, offsets, longest_q, longest_kv, None)
            self.operands, self.aligned = own, offsets[0] is offsets[1] and offsets[2] is offsets[3]
        self.aligned = self.aligned and own.tokens[0] == own.tokens[1]
        for side in _SIDES if self.packing and context.balanced else ():
            name = next(name for name in (f"cu_seqlens_{side}_padded", f"cu_seqlens_{side}") if name in self.inputs)
            dealing.check_divisible(name, self.inputs[name], 2 * context.size)

    def add_score_mod(self, *arguments: Any) -> None:
        _refuse("score_mod")

    def _starts(self, side: str) -> Tensor | None:
        name = f"cu_seqlens_{side}"
        return self.inputs.get(f"{name}_padded", self.inputs[name]) if self.packing else None

    def _bounds(self, side: str, tokens: int) -> Tensor:
        """Of an array of so many tokens that holds the same share of every sequence."""
        whole = self.tokens[side] * self.context.size
        return dealing.bounds_of(self._starts(side), whole, self.q.device) // (whole // tokens if tokens else 1)

    def _order(self, side: str, tokens: int, ranks: int) -> exchange.Order | None:
        """For an array of so many tokens that these ranks share."""
        if not self.context.balanced:
            return None
        order = dealing.dealt(self._bounds(side, tokens), tokens, ranks)
        return exchange.Order(order, dealing.inverse(order))

    def _agree(self) -> None:
        """A fact that changes costs round trips. Sizes change for all layers at once, so only the first one asks."""
        context, training = self.context, torch.is_grad_enabled()
        tensors = dict(zip(NAMES, (self.q, self.k, self.v), strict=True)) | self.inputs
        facts = {"dtype": self.q.dtype, "cp_comm_type": context.scheme, "load balancing": context.balanced}
        facts["the inputs"] = tuple(tensors)
        facts["what needs a gradient"] = tuple(name for name, x in tensors.items() if x.requires_grad and training)
        kind = f"{self.attention_type} attention"
        title = f"the {kind} of layer {self.layer_number}" + " under no_grad" * (not training)
        context.agree(title, **facts, **vars(self.settings.options))
        context.agree(f"{kind} of {', '.join(tensors)}", **{name: tuple(x.shape) for name, x in tensors.items()})

    def run(self, deterministic: bool, bf16_backward: bool, names: tuple[str, ...]) -> tuple[Tensor, Tensor | None]:
        if self.q.is_meta:
            return super().run(deterministic, bf16_backward, names)
        if self.packing and self.inputs.keys() & set(_OVER_SCORES):
            _refuse("a bias or a mask with thd", "only with sbhd or bshd")
        recorder.refuse()
        self._agree()
        context, flipped = self.context, self.operands.layout == "bshd"
        self.tokens = dict(zip(_SIDES, self.operands.tokens, strict=True))
        if flipped:  # collectives divide the first dimension
            self.q, self.k, self.v = (x.transpose(0, 1) for x in (self.q, self.k, self.v))
            self.changes += ("q_format", "sbhd"), ("kv_format", "sbhd")
        self.inputs |= {n: x.view((1,) * (4 - x.dim()) + x.shape) for n, x in self.inputs.items() if n in _OVER_SCORES}
        with torch.cuda.device(self.q.device if self.q.is_cuda else -1):
            order = None if context.heads is None else self._take_heads(context.heads)
            if context.keys is not None:
                out, top = self._with_all_keys(context.keys, deterministic, bf16_backward, names)
            else:
                self.operands = describe(self.q, self.k, self.v, "thd" if self.packing else "sbhd")
                out, top = super().run(deterministic, bf16_backward, names)
                out = out.unflatten(-1, (self.q.shape[-2], self.v.shape[-1]))
            if context.heads is not None:
                out = exchange.to_tokens(context.heads, order, out)
                top = None if top is None else comm.all_gather(top, context.heads).wait()
        out = out.flatten(-2)
        return out.transpose(0, 1).contiguous() if flipped else out, None if top is None else top.to(out.dtype)

    def _take_heads(self, group: Any) -> exchange.Order | None:
        """Trade with the group for all its tokens of this rank's share of the heads. Gives the queries' order."""
        ranks, (heads, groups) = group.size(), (self.q.shape[-2], self.k.shape[-2])
        if groups % ranks:
            self.k, self.v = (x.repeat_interleave(ranks // math.gcd(ranks, groups), -2) for x in (self.k, self.v))
        order = self._order("q", len(self.q) * ranks, ranks)
        keys = order if self.aligned else self._order("kv", len(self.k) * ranks, ranks)
        self.q, self.k, self.v = exchange.to_heads(group, (order, keys, keys), self.q, self.k, self.v)
        for name, x in self.inputs.items():
            axis = -3 if name in _OVER_SCORES else -1
            if name in _OVER_SCORES and x.shape[2] == self.tokens["q"]:
                by_token = x.expand(-1, max(x.shape[1], ranks), -1, -1).permute(2, 0, 1, 3)
                self.inputs[name] = exchange.to_heads(group, (order,), by_token)[0].permute(1, 2, 0, 3)
            elif name in (*_OVER_SCORES, "sink", "slopes") and x.dim() and x.shape[axis] == heads:
                self.inputs[name] = x.chunk(ranks, axis)[group.rank()]
            elif name == "seed" and self.context.keys is None:  # or every rank's heads would drop the same places
                self.inputs[name] = x + group.rank()
        return order

    def _whole(self, side: str, tokens: int) -> dealing.Whole:
        totals = self.inputs.get(f"cu_seqlens_{side}")
        lengths = self.q.new_full(self.q.shape[1:2], tokens, dtype=torch.int32) if totals is None else totals.diff()
        return dealing.Whole(tokens, lengths, self._starts(side), self.context.balanced)

    def _steps(self, group: Any, gathers: bool) -> list[list[Pair]]:
        options, balanced, ranks, rank = self.settings.options, self.context.balanced, group.size(), group.rank()
        queries, keys, alibi, sides = len(self.q), len(self.k), "slopes" in self.inputs, None
        if "cu_seqlens_q" in self.inputs or alibi:
            sides = self._whole("q", queries * ranks), self._whole("kv", keys * ranks)
        planner = Planner(options.window, options.bottom_right, alibi, sides, self.aligned, self.packing)
        own = spans_of(rank, ranks, balanced, queries)
        if gathers:
            return [list(planner.pairs(own, [Span(0, 1, 0, keys * ranks)]))]
        return [
            list(planner.pairs(own, spans_of((rank - step) % ranks, ranks, balanced, keys))) for step in range(ranks)
        ]

    def _with_all_keys(self, group: Any, *choices: Any) -> tuple[Tensor, Tensor | None]:
        context, options, ranks = self.context, self.settings.options, group.size()
        q, kv, gathers, halves = self.q, torch.cat([self.k, self.v], -1), context.scheme == "all_gather", None
        if self.packing and context.balanced:  # so that each of a rank's two chunks is an array of its own
            q = q.index_select(0, halves := dealing.halves(self._bounds("q", len(q)), len(q)))
            kv = kv if gathers else kv.index_select(0, dealing.halves(self._bounds("kv", len(kv)), len(kv)))
        order = self._order("kv", len(kv) * ranks, ranks) if gathers else None
        given = {name: x for name, x in self.inputs.items() if name not in OFFSETS}
        rounds = options.fp8 and torch.is_grad_enabled() and any(x.requires_grad for x in (q, kv, *given.values()))
        steps, plan = self._steps(group, gathers), self._planned(*choices)
        route = ring.Ring(group, gathers, order, steps, plan, context.rank, rounds, options.max_logit)
        out, top = ring.attend(route, q, kv, given)
        top = None if top is None else comm.all_gather(top[None], group).wait().amax(0)
        return out if halves is None else out.index_select(0, dealing.inverse(halves)), top

    def _planned(self, deterministic: bool, bf16_backward: bool, names: tuple[str, ...]) -> Any:
        """What plans a pair. It is kept for the backward pass, and so holds none of this call's tensors."""
        settings, changes = self.settings, self.changes + self.precision
        changes += (("score_mod", ALIBI),) if "slopes" in self.inputs else ()
        flags = deterministic or torch.are_deterministic_algorithms_enabled(), bool(bf16_backward)

        def plan(operands: Operands, inputs: Inputs, pair: Pair) -> backends.Plan:
            # cuDNN gives log-sums only in training.
            return backends.plan(
                settings, operands, tuple(inputs), pair.packing, changes + pair.changes, True, *flags, names
            )

        return plan
