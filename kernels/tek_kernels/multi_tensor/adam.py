"""The kernel of Adam, for every way of storing the weight and the moments."""

import triton
import triton.language as tl

from tek_kernels.multi_tensor import options
from tek_kernels.multi_tensor.walk import find_chunk, load, pointer, store, type_of, walk
from tek_kernels.pieces.numbers import bits, decode_fp8, divide, encode_fp8, from_bits, record_amax

_SMALLEST_SCALE = tl.constexpr(options.SMALLEST_SCALE)


@triton.constexpr_function
def _name(state: int, suffix: str = "") -> str:
    return options.SCALED[state] + suffix


@triton.constexpr_function
def _largest(dtype: str) -> float:
    return options.LARGEST[dtype]


@triton.jit
def _correction(beta: tl.tensor, step: tl.tensor) -> tl.tensor:
    """1 / (1 - beta^step), or 1 for step 0."""
    power, square = (step > 0).to(tl.float64), beta.to(tl.float64)
    while step > 0:
        power = tl.where(step % 2 == 1, power * square, power)
        square *= square
        step //= 2
    return divide(1.0, (1 - power).to(tl.float32))


@triton.jit
def _load_state(
    place: tl.tuple, scales: tl.tuple, LISTS: tl.constexpr, STATE: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    x = load(place, LISTS, _name(STATE), ARCH)
    if x.dtype == tl.uint8:
        x = decode_fp8(x, "e4m3", ARCH)
    if type_of(LISTS, _name(STATE, "_scale")) != "":
        x *= scales[STATE]
    return x


@triton.jit
def _advance(place: tl.tuple, given: tl.tuple, LISTS: tl.constexpr, ARCH: tl.constexpr) -> tl.tuple:
    """The unscaled gradient, and the new moments and weight."""
    lr, beta1, beta2, eps, l2, decay, correction1, correction2, scales = given[0]
    grad = load(place, LISTS, "grad", ARCH)
    if type_of(LISTS, "master") == "" or type_of(LISTS, "param") == "float32":
        p = load(place, LISTS, "param", ARCH)
    elif type_of(LISTS, "master") == "int16":
        p = from_bits(bits(load(place, LISTS, "param", ARCH)) + load(place, LISTS, "master", ARCH))
    else:
        p = _load_state(place, scales, LISTS, 2, ARCH)
    if given[1] is not None:
        grad *= tl.load(given[1])
    g = tl.where(l2 != 0, grad + l2 * p, grad)
    m = beta1 * _load_state(place, scales, LISTS, 0, ARCH) + (1 - beta1) * g
    v = beta2 * _load_state(place, scales, LISTS, 1, ARCH) + (1 - beta2) * g * g
    return grad, (m, v, p - lr * (tl.div_rn(m * correction1, tl.sqrt_rn(v * correction2) + eps) + decay * p))


@triton.jit
def _raised(amax: tl.tensor, x: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """On the magnitudes' bits, which keeps a NaN."""
    return tl.maximum(amax, tl.where(mask, bits(x) & 0x7FFFFFFF, 0))


@triton.jit
def _measure_block(
    place: tl.tuple, amaxes: tl.tuple, given: tl.tuple, LISTS: tl.constexpr, ARCH: tl.constexpr
) -> tl.tuple:
    m, v, p = _advance(place, given, LISTS, ARCH)[1]
    return _raised(amaxes[0], m, place[2]), _raised(amaxes[1], v, place[2]), _raised(amaxes[2], p, place[2])


@triton.jit
def _update_block(
    place: tl.tuple, amax: tl.tensor, given: tl.tuple, LISTS: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    """`given` ends with what each state is multiplied by to be stored, and an FP8 parameter's scale and format."""
    grad, states = _advance(place, given, LISTS, ARCH)
    p, remainder = states[2], states[2]
    if given[1] is not None:
        store(place, LISTS, "grad", grad, ARCH)
    if type_of(LISTS, "master") == "int16":
        word = tl.where(p != p, 0x7FC00000, bits(p))
        p, remainder = ((word + 0x8000) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True), word.to(tl.int16)
    elif type_of(LISTS, "param") == "uint8":
        amax, p = _raised(amax, p, place[2]), encode_fp8(p * given[3], given[4], ARCH)
    store(place, LISTS, "param", p, ARCH)
    store(place, LISTS, "copy", states[2], ARCH)
    for state in tl.static_range(3):
        _store_state(place, (states[0], states[1], remainder)[state], given[2][state], LISTS, state, ARCH)
    return amax


@triton.jit
def _store_state(
    place: tl.tuple, x: tl.tensor, factor: tl.tensor, LISTS: tl.constexpr, STATE: tl.constexpr, ARCH: tl.constexpr
) -> None:
    if type_of(LISTS, _name(STATE, "_scale")) != "":
        x *= factor
    if type_of(LISTS, _name(STATE)) == "uint8":
        x = encode_fp8(x, "e4m3", ARCH)
    store(place, LISTS, _name(STATE), x, ARCH)


@triton.jit
def _scales(
    addresses: tl.tuple,
    first: tl.tensor,
    amaxes: tl.tensor,
    old_scales: tl.tensor,
    slot: tl.tensor,
    LISTS: tl.constexpr,
    STATE: tl.constexpr,
    MEASURE: tl.constexpr,
) -> tl.tuple:
    """A state's old scale, and the reciprocal of its new one.

    The tensor's first program puts the old one aside while measuring, and overwrites it while updating.
    """
    old, factor = 1.0, 1.0
    if type_of(LISTS, _name(STATE, "_scale")) != "":
        scale = pointer(addresses, LISTS, _name(STATE, "_scale"))
        if MEASURE:
            old = tl.load(scale)
            tl.store(old_scales + slot + STATE, old, mask=first)
        else:
            new = divide(tl.load(amaxes + slot + STATE), _largest(type_of(LISTS, _name(STATE))))
            new = tl.where(new < _SMALLEST_SCALE, _SMALLEST_SCALE, new)
            tl.store(scale, new, mask=first)
            old, factor = tl.load(old_scales + slot + STATE), divide(1.0, new)
    return old, factor


@triton.jit
def adam_kernel(
    table: tl.tensor,
    flag: tl.tensor,
    lr_tensor: tl.tensor,
    step_tensor: tl.tensor,
    inv_scale: tl.tensor,
    amaxes: tl.tensor,
    old_scales: tl.tensor,
    count: tl.int32,
    lr: tl.float32,
    beta1: tl.float32,
    beta2: tl.float32,
    eps: tl.float32,
    step: tl.float32,
    l2: tl.float32,
    decay: tl.float32,
    LISTS: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    FMT: tl.constexpr,
    MEASURE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """m = β₁m + (1 - β₁)g;  v = β₂v + (1 - β₂)g²;  p -= lr·(m̂ / (√v̂ + eps) + decay·p), where g = grad + l2·p.

    Reads and writes each list once: 28 bytes an element in FP32, and as many with a BF16 parameter and its master.
    With `MEASURE` it writes no list, and records the amaxes of the new state.
    """
    if flag is not None:
        if tl.load(flag) == 1:
            return
    if lr_tensor is not None:
        lr = tl.load(lr_tensor)
    steps = step.to(tl.int32) if step_tensor is None else tl.load(step_tensor)
    tensor, first, chunk = find_chunk(table, count, LISTS, CHUNK)
    olds, factors, zeros = (), (), tl.zeros((BLOCK,), tl.int32)
    for state in tl.static_range(3):
        old, factor = _scales(chunk[0], first, amaxes, old_scales, 3 * tensor, LISTS, state, MEASURE)
        olds, factors = olds + (old,), factors + (factor,)  # type: ignore[assignment]
    numbers = lr, beta1, beta2, eps, l2, decay, _correction(beta1, steps), _correction(beta2, steps), olds
    if MEASURE:
        found = walk(_measure_block, chunk, (zeros, zeros, zeros), (numbers, inv_scale), LISTS, BLOCK, ARCH)
        for state in tl.static_range(3):
            if type_of(LISTS, _name(state, "_scale")) != "":
                record_amax(amaxes, 3 * tensor + state, tl.max(found[state]))
    elif type_of(LISTS, "param") == "uint8":
        scale = tl.load(pointer(chunk[0], LISTS, "param_scale"))
        amax = walk(_update_block, chunk, zeros, (numbers, inv_scale, factors, scale, FMT), LISTS, BLOCK, ARCH)
        record_amax(pointer(chunk[0], LISTS, "param_amax"), 0, tl.max(amax))
        tl.store(pointer(chunk[0], LISTS, "param_scale_inv"), divide(1.0, scale), mask=first)
    else:
        walk(_update_block, chunk, zeros, (numbers, inv_scale, factors), LISTS, BLOCK, ARCH)
