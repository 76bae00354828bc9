import argparse

SUMMARY = "compile a model's kernels into the kernel cache, ahead of a job"

SIZES = "hidden", "ffn", "heads", "kv_heads", "sequence", "batch"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--recipe",
        action="append",
        metavar="NAMES",
        help="any of bf16, delayed, current, block, mx and nvfp4, with commas (default: all)",
    )
    add("--framework", choices=("pytorch", "jax"), help="only this one (default: each that is installed)")
    add("--workers", type=int, metavar="N", help="how many kernels to compile at once (default: one for each core)")
    add("--measure", action="store_true", help="also time each first step, from an empty cache and from the full one")

    add = parser.add_argument_group("the model").add_argument
    add("--model", choices=("8b", "1b", "small"), default="small", help="the sizes that are not given (default: small)")
    for name in SIZES:
        add(f"--{name.replace('_', '-')}", type=int, metavar="N")
    add("--vocabulary", type=int, default=0, metavar="N", help="also compile PyTorch's cross entropy for this many")
    add("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16", help="(default: bfloat16)")
    add("--normalization", choices=("RMSNorm", "LayerNorm"), default="RMSNorm", help="(default: RMSNorm)")
    add("--activation", default="swiglu", metavar="NAME", help="as LayerNormMLP names it (default: swiglu)")
    add("--layout", choices=("bshd", "sbhd"), default="bshd", help="(default: bshd)")
    add("--bias", action="store_true", help="the linear layers have biases")
    add("--no-rope", dest="rope", action="store_false", help="there is no rotary embedding")
    add("--dropout", type=float, default=0.0, metavar="RATE", help="of attention and of the hidden states (default: 0)")
