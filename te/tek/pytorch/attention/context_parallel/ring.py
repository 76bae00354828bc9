"""A rank's queries against all ranks' keys, which come round a ring or are gathered. Tokens come first.

Each pair of chunks is an ordinary call of attention, and their outputs are merged by their log-sums. Given the merged
output and log-sums, a pair's ordinary backward pass gives its exact share of the gradients.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tek.pytorch.arrays import arrays_on
from tek.pytorch.attention.backends import Plan
from tek.pytorch.attention.context_parallel.exchange import Order, by_rank, joined
from tek.pytorch.attention.context_parallel.pairs import Pair
from tek.pytorch.attention.cudnn import sink_gradient
from tek.pytorch.attention.problem import Inputs, Operands, describe
from tek.pytorch.device import dense
from tek.pytorch.linear_function import first_order
from tek.pytorch.parallel import comm
from tek.pytorch.tensor.base import plain
from tek_kernels.attention.reference import round_to_fp8


class Ring(NamedTuple):
    group: Any
    gathers: bool
    order: Order | None  # of the gathered keys
    steps: list[list[Pair]]  # one, if the keys are gathered
    plan: Callable[[Operands, Inputs, Pair], Plan]
    salt: int  # of dropout's seeds, which differs between ranks
    rounds: bool  # q, k and v go to FP8's values first, so that both passes of every pair see the same ones
    max_logit: bool

    def visits(self, kv: Tensor) -> Iterator[Tensor]:
        """The keys and values of each step. The next step's travel while the caller works on these."""
        if self.gathers:
            kv = joined(comm.all_gather(kv, self.group).wait(), self.order)
        for _ in self.steps[1:]:
            coming = comm.shift(kv, self.group)
            yield kv
            kv = coming.wait()
        yield kv

    def send_home(self, dkv: Tensor, step: int) -> comm.Pending:
        """Straight to its owner, who adds in FP32. Passed on round the ring, a sum would be rounded at every rank."""
        if self.gathers:
            return comm.reduce_scatter(by_rank(dkv, self.order), self.group)
        return comm.shift(dkv, self.group, -step)

    def calls(self, step: int, q: Tensor, kv: Tensor, given: Inputs) -> Iterator[tuple[Pair, Plan, Any, Inputs]]:
        """Each pair of a step, with its plan, its q, k and v, and its other inputs."""
        layout = "thd" if q.dim() == 3 else "sbhd"
        for index, pair in enumerate(self.steps[step]):
            layers = q[pair.rows], kv[pair.columns, ..., : q.shape[-1]], kv[pair.columns, ..., q.shape[-1] :]
            if q.is_cuda and (not describe(*layers, layout).tidy or any(x.data_ptr() & 15 for x in layers)):
                layers = tuple(dense(x).view(-1).view(x.shape) for x in layers)  # type: ignore[assignment]
            inputs = pair.inputs | {name: _part(given[name], pair) for name in ("bias", "mask") if name in given}
            inputs |= {"alibi": given["slopes"][..., None, None]} if "slopes" in given else {}
            if "seed" in given:
                inputs["seed"] = given["seed"] + (4 * (self.salt * len(self.steps) + step) + index)
            yield pair, self.plan(describe(*layers, layout), inputs, pair), layers, inputs


def _part(x: Tensor, pair: Pair) -> Tensor:
    """Of a tensor over this rank's queries and all keys."""
    return x[:, :, pair.rows if x.shape[2] > 1 else slice(None), pair.positions if x.shape[3] > 1 else slice(None)]


def _by_token(lse: Tensor) -> Tensor:
    return lse if lse.dim() == 2 else lse.permute(2, 0, 1)


def _by_head(lse: Tensor) -> Tensor:
    """As the backends have it."""
    return dense(lse if lse.dim() == 2 else lse.permute(1, 2, 0))


def _finite(lse: Tensor) -> Tensor:
    """Anything finite will do for a query that has seen no key."""
    return lse.nan_to_num(torch.nan, torch.inf, 0.0)


def _merge(out: Tensor, lse: Tensor, more: Tensor, more_lse: Tensor) -> None:
    total = torch.logaddexp(lse, more_lse)
    level = _finite(total)
    out.mul_((lse - level).exp_()[..., None]).addcmul_(more.view(out.shape), (more_lse - level).exp_()[..., None])
    lse.copy_(total)


class _Attention(torch.autograd.Function):
    """`kv` holds each key followed by its value. The output keeps its heads apart."""

    @staticmethod
    def forward(ctx: Any, ring: Ring, names: tuple[str, ...], q: Tensor, kv: Tensor, *others: Tensor) -> Any:
        given, size = dict(zip(names, others, strict=True)), q.shape[-1]
        if ring.rounds:
            parts = q, kv[..., :size], kv[..., size:]
            q, k, v = (round_to_fp8(arrays_on(q.device), x.float()).to(x.dtype) for x in parts)
            kv = torch.cat([k, v], -1)
        out = q.new_zeros((*q.shape[:-1], kv.shape[-1] - size), dtype=torch.float32)
        lse, top = out.new_full(q.shape[:-1], -torch.inf), out.new_full(q.shape[-2:-1], -torch.inf)
        if "sink" in given:
            lse.copy_(given["sink"])
        for step, visiting in enumerate(ring.visits(kv)):
            for pair, plan, (queries, keys, values), inputs in ring.calls(step, q, visiting, given):
                result = plan.forward(queries, keys, values, inputs)
                sums = _by_token(result.lse)
                sums = sums if pair.real is None else torch.where(pair.real[..., None], sums, -torch.inf)
                _merge(out[pair.rows], lse[pair.rows], result.out, sums)
                top = top if result.max_logit is None else torch.maximum(top, result.max_logit)
        out = out.to(q.dtype)
        ctx.ring, ctx.names = ring, names
        ctx.save_for_backward(q, kv, out, lse, *others)
        ctx.mark_non_differentiable(top)
        return out, top if ring.max_logit else None

    @staticmethod
    @first_order
    def backward(ctx: Any, dout: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        ring, (q, kv, out, lse, *others) = ctx.ring, ctx.saved_tensors
        given, size = dict(zip(ctx.names, others, strict=True)), q.shape[-1]
        out, dout, lse = out.flatten(-2), dense(plain(dout, "the gradient")).flatten(-2), _finite(lse)
        dq, dkv = (x.new_zeros(x.shape, dtype=torch.float32) for x in (q, kv))
        learned = "bias" in given and given["bias"].requires_grad
        dbias, leaving = torch.zeros_like(given["bias"], dtype=torch.float32) if learned else None, None
        for step, visiting in enumerate(ring.visits(kv)):
            share = visiting.new_zeros(visiting.shape, dtype=torch.float32) if step or ring.gathers else dkv
            for pair, plan, layers, inputs in ring.calls(step, q, visiting, given):
                saved = dense(out[pair.rows]), _by_head(lse[pair.rows]), dense(dout[pair.rows])
                grads = plan.backward(*layers, *saved, inputs)
                dq[pair.rows].add_(grads.dq)
                share[pair.columns, ..., :size].add_(grads.dk)
                share[pair.columns, ..., size:].add_(grads.dv)
                if dbias is not None:
                    _part(dbias, pair).add_(grads.dbias)
            if leaving:
                dkv += leaving.wait()
            leaving = None if share is dkv else ring.send_home(share.to(kv.dtype), step)
        dsink = sink_gradient(given, out, _by_head(lse), dout, "thd" if q.dim() == 3 else "sbhd")
        dq = dq.to(q.dtype)
        if leaving:
            dkv += leaving.wait()
        return None, None, dq, dkv.to(kv.dtype), *map({"bias": dbias, "sink": dsink}.get, ctx.names)


def attend(ring: Ring, q: Tensor, kv: Tensor, given: Inputs) -> tuple[Tensor, Tensor | None]:
    """The output, and the largest logits of this rank's queries if the ring gives them."""
    return _Attention.apply(ring, tuple(given), q, kv, *given.values())
