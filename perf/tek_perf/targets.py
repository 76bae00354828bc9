"""The ratios that tek aims for. They were set for Hopper; other GPUs report their ratios with no target."""

_HOPPER = {
    "cast delayed": 0.88,
    "cast current": 0.88,
    "cast block": 0.88,
    "cast block-2d": 0.88,
    "cast mx": 0.80,
    "cast nvfp4": 0.65,
    "cast nvfp4-2d": 0.65,
    "cast nvfp4-hadamard": 0.55,
    "linear delayed": 1.6,
    "linear mx": 0.7,
    "linear nvfp4": 0.7,
    "host delayed": 2.2,
    # "case / rival"
    "layer 8b-bf16 / te": 1.0,
    "layer 8b-delayed / te": 1.08,
    "layer 8b-delayed / te's memory": 0.65,
    "layer 8b-current / te": 1.08,
    "layer 8b-block / te": 1.08,
    "layer 1b-delayed / te": 1.6,
    "layer 1b-delayed / torchao": 1.2,
    "layer 1b-current / te": 1.6,
    "layer 1b-current / torchao": 1.2,
    "layer small-delayed / te": 2.2,
    "kernel / device copy": 0.85,
    "kernel / te": 1.0,
    "attention plain / te": 1.0,
    "attention thd / te": 0.9,
    "attention window / te": 0.9,
    "attention sink / te": 0.9,
    "attention fp8 / tek in BF16": 1.0,
    "attention triton / SDPA flash": 1.1,
}
# The H200 has the H100's arithmetic and 1.4 times its bandwidth.
_H200 = _HOPPER | {"cast block": 0.75, "cast block-2d": 0.75}


def target_for(case: str, arch: int, gpu: str) -> float | None:
    return (_H200 if "H200" in gpu else _HOPPER).get(case) if arch == 90 else None
