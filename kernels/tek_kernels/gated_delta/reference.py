"""The gated delta rule and its gradients in FP32, a chunk at a time, on arrays of [batch, heads, tokens, size]."""

from typing import NamedTuple

from tek_kernels.arrays import Arrays, Tensor
from tek_kernels.attention.reference import Padded
from tek_kernels.gated_delta.options import EPSILON, LEAST_LOG, GatedDelta
from tek_kernels.gated_delta.plan import problem_of
from tek_kernels.host import describe

_CHUNK = 64


class _Chunk(NamedTuple):
    """All that does not depend on the state. A token's numbers are columns."""

    q: Tensor
    k: Tensor
    v: Tensor
    beta: Tensor
    below: Tensor
    decays: Tensor  # Γ
    reads: Tensor  # exp(G)
    writes: Tensor  # exp(G_last - G)
    scores: Tensor  # P
    inverse: Tensor  # T

    def update(self, state: Tensor) -> Tensor:
        return self.inverse @ (self.beta * (self.v - self.reads * (self.k @ state.mT)))

    def advance(self, state: Tensor, update: Tensor) -> Tensor:
        return self.reads[:, :, -1:] * state + (self.writes * update).mT @ self.k


class _Call:
    def __init__(self, xp: Arrays, options: GatedDelta, inputs: dict[str, Tensor], backward: bool) -> None:
        batch, side, state = problem_of(options, describe(inputs), backward)
        offsets = inputs.get("cu_seqlens")
        longest = int((offsets[1:] - offsets[:-1]).max()) if offsets is not None and batch else 0
        self.xp, self.options, self.scale = xp, options, options.scale_for(state.shape[-1])
        self.sequences = Padded(xp, side, {"cu_seqlens_q": offsets}, batch, max(longest, 0))
        self.q, self.k, self.v = (self.sequences.gather(inputs[name]) for name in "qkv")
        self.g, self.beta = (self.sequences.gather(inputs[name][..., None]) for name in ("g", "beta"))
        self.factors = [(_dots(x, x) + EPSILON) ** -0.5 if options.normalize else 1.0 for x in (self.q, self.k)]
        self.q, self.k = self.q * self.factors[0], self.k * self.factors[1]
        self.zeros = xp.broadcast_to(xp.constant(0.0), state.shape)
        self.spans = [slice(first, first + _CHUNK) for first in range(0, self.q.shape[2], _CHUNK)]

    def chunk(self, span: slice) -> _Chunk:
        xp = self.xp
        q, k, v, g, beta = (x[:, :, span] for x in (self.q, self.k, self.v, self.g, self.beta))
        column = xp.arange(q.shape[2])
        row, logs = column[:, None], xp.cumsum(xp.where(g < LEAST_LOG, LEAST_LOG, g), 2)
        decays = xp.where(row >= column, xp.exp(logs - logs.mT), 0.0)
        lower, inverse = beta * decays * (k @ k.mT), xp.astype(row == column, "float32")
        for level in range((len(column) - 1).bit_length()):  # join the inverses of diagonal blocks in pairs
            inverse = (
                inverse - inverse @ xp.where((row > column) & ((row ^ column) >> level == 1), lower, 0.0) @ inverse
            )
        q, writes = q * self.scale, xp.exp(logs[:, :, -1:] - logs)
        return _Chunk(q, k, v, beta, row > column, decays, xp.exp(logs), writes, decays * (q @ k.mT), inverse)

    def joined(self, parts: list[Tensor], like: Tensor) -> Tensor:
        return self.xp.concatenate([like[:, :, :0], *parts], 2)


def _dots(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1)[..., None]


def forward(xp: Arrays, options: GatedDelta, **inputs: Tensor) -> dict[str, Tensor]:
    call, parts = _Call(xp, options, inputs, backward=False), []
    state = inputs.get("initial", call.zeros)
    for chunk in map(call.chunk, call.spans):
        update = chunk.update(state)
        parts.append(chunk.reads * (chunk.q @ state.mT) + chunk.scores @ update)
        state = chunk.advance(state, update)
    out = xp.astype(call.sequences.scatter(call.joined(parts, call.v)), xp.dtype_name(inputs["v"]))
    return {"out": out} | ({"final": state} if options.final else {})


def _chunk_gradients(xp: Arrays, chunk: _Chunk, state: Tensor, dstate: Tensor, dout: Tensor) -> tuple[Tensor, ...]:
    """Those of q, k, v, g and beta, and of the state before the chunk, given that of the state after it."""
    q, k, v, beta, below, decays, reads, writes, scores, inverse = chunk
    update, kept = chunk.update(state), reads[:, :, -1:]
    dupdate = inverse.mT @ (scores.mT @ dout + writes * (k @ dstate.mT))
    dscores, doverlaps = dout @ update.mT, xp.where(below, -decays * (dupdate @ update.mT), 0.0)
    q_read, k_read, written = reads * (dout @ state), -reads * (dupdate @ state), writes * (update @ dstate)
    dq = q_read + (decays * dscores) @ k
    dk = beta * k_read + written + (decays * dscores).mT @ q + (beta * doverlaps + (beta * doverlaps).mT) @ k
    dbeta = _dots(dupdate, v) + _dots(k_read, k) + _dots(doverlaps, k @ k.mT)
    # A token's g decays all that passes from the state or an earlier token, to it, a later one or the next state.
    pairs = xp.where(below, dscores * scores, 0.0) + beta * doverlaps * (k @ k.mT)
    dlogs = (pairs.sum(-1) - pairs.sum(-2))[..., None] + _dots(q_read, q) + beta * _dots(k_read, k)
    whole = kept * _dots(state, dstate).sum(-2)[..., None]
    dg = xp.where(below, _dots(written, k).mT, dlogs.mT).sum(-1)[..., None] + whole
    dv = beta * dupdate
    return dq, dk, dv, dg, dbeta, kept * dstate + (reads * dout).mT @ q - (reads * dv).mT @ k


def backward(xp: Arrays, options: GatedDelta, **inputs: Tensor) -> dict[str, Tensor]:
    call = _Call(xp, options, inputs, backward=True)
    chunks, states = list(map(call.chunk, call.spans)), [inputs.get("initial", call.zeros)]
    for chunk in chunks[:-1]:
        states.append(chunk.advance(states[-1], chunk.update(states[-1])))
    dout, dstate, parts = call.sequences.gather(inputs["dout"]), inputs.get("dfinal", call.zeros), []
    for span, chunk, state in reversed(list(zip(call.spans, chunks, states, strict=False))):
        *gradients, dstate = _chunk_gradients(xp, chunk, state, dstate, dout[:, :, span])
        parts.append(gradients)
    results = {"dinitial": dstate} if "initial" in inputs else {}
    for index, name in enumerate(("q", "k", "v", "g", "beta")):
        x = getattr(call, name)
        gradient = call.joined([part[index] for part in reversed(parts)], x) * (call.scale if name == "q" else 1.0)
        if options.normalize and index < 2:
            gradient = (gradient - x * _dots(gradient, x)) * call.factors[index]
        gradient = call.sequences.scatter(gradient).reshape(inputs[name].shape)
        results[f"d{name}"] = xp.astype(gradient, xp.dtype_name(inputs[name]))
    return results
