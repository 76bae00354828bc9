"""The ratios that tek aims for. They were set for Hopper; other GPUs report their ratios with no target."""

#: By "case / rival".
_HOPPER = {
    "cast delayed / device copy": 0.88,
    "cast current / device copy": 0.88,
    "cast block / device copy": 0.88,
    "cast block-2d / device copy": 0.88,
    "cast mx / device copy": 0.80,
    "cast nvfp4 / device copy": 0.65,
    "cast nvfp4-2d / device copy": 0.65,
    "cast nvfp4-hadamard / device copy": 0.55,
    "linear delayed / nn.Linear": 1.6,
    "linear delayed / flax Dense": 1.6,
    "linear mx / nn.Linear": 0.7,
    "linear mx / flax Dense": 0.7,
    "linear nvfp4 / nn.Linear": 0.7,
    "linear nvfp4 / flax Dense": 0.7,
    "host delayed / nn.Linear": 2.2,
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
    "graphed small-delayed / te": 1.0,
    "graphed small-delayed / its kernels": 1.1,
    "graphed small-current / te": 1.0,
    "graphed small-current / its kernels": 1.1,
    "graphed small-block / te": 1.0,
    "graphed small-block / its kernels": 1.1,
    "captured small-delayed / its kernels": 1.1,
    "graphed small-bf16 / te": 1.0,
    "graphed small-bf16 / its kernels": 1.1,
    "ops mlp / LayerNormMLP": 1 / 1.03,
    "grouped linear 32 fp8 / te": 4.0,
    "grouped linear 32 fp8 / grouped BF16": 1.1,
    "compiled / eager": 1.0,
    **{
        f"jax layer {size}-{recipe} / {rival}": target
        for size in ("8b", "1b")
        for recipe in ("delayed", "current")
        for rival, target in {"flax BF16": 1.4, "flax FP8": 1.08, "PyTorch's kernels": 1.05}.items()
    },
    "grouped forward 32 fp8 / grouped BF16": 1.75,
    "grouped dgrad 32 fp8 / grouped BF16": 1.5,
    "grouped wgrad 32 fp8 / grouped BF16": 1.5,
    "jax grouped gemm / PyTorch's kernels": 1.1,
    "kernel / device copy": 0.85,
    "kernel / te": 1.0,
    "permute 32 / device copy": 0.8,
    "unpermute 32 / device copy": 0.8,
    "router / te": 1.0,
    "mhc / te": 1.0,
    "adam / device copy": 0.88,
    "adam / te": 1.0,
    "adam scaled / te": 1.0,
    "attention plain / te": 1.0,
    "attention thd / te": 0.9,
    "attention window / te": 0.9,
    "attention sink / te": 0.9,
    "attention fp8 / tek in BF16": 1.0,
    "attention triton / SDPA flash": 1.1,
}
# The H200 has the H100's arithmetic and 1.4 times its bandwidth.
_H200 = _HOPPER | {"cast block / device copy": 0.75, "cast block-2d / device copy": 0.75}


def target_for(case: str, arch: int, gpu: str) -> float | None:
    return (_H200 if "H200" in gpu else _HOPPER).get(case) if arch == 90 else None
