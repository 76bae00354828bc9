"""Train a small model with `megatron.core`, on whichever Transformer Engine `import transformer_engine` finds.

    torchrun --standalone -m tek_validation.outside.mcore.train '{"config": {"fp8": "hybrid"}}'

The argument holds fields of `Job`.
"""

import dataclasses
import json
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.num_microbatches_calculator import reconfigure_num_microbatches_calculator
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import MLATransformerConfig, TransformerConfig, cuda_graphs
from megatron.core.transformer.module import Float16Module
from megatron.core.utils import get_te_version

from . import models

MICROBATCHES = 2
#: The rate is zero at first, so that runs can be compared on the same weights once their scales and graphs are ready.
STILL_STEPS, WARM_UP_STEPS = 4, 4
_PARALLEL = ("tensor_model", "pipeline_model", "context", "expert_model")


@dataclasses.dataclass
class Job:
    """`config`, `optimizer` and `ddp` are options of Megatron's configurations. A string `torch.X` is that type."""

    steps: int = 28
    width: int = 256
    rows: int = 4
    length: int = 128
    rate: float = 5e-4
    packed: bool = False
    vision: bool = False
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    optimizer: dict[str, Any] = dataclasses.field(default_factory=dict)
    ddp: dict[str, Any] = dataclasses.field(default_factory=dict)
    #: Set on the config after Megatron has checked it, which keeps its overlapped schedule to several GPUs.
    unchecked: dict[str, Any] = dataclasses.field(default_factory=dict)
    #: Folders: a checkpoint to start from, and one to write halfway.
    load: str = ""
    save: str = ""
    load_optimizer: bool = True


def _typed(options: dict[str, Any]) -> dict[str, Any]:
    return {name: getattr(torch, x[6:]) if str(x).startswith("torch.") else x for name, x in options.items()}


def _config(job: Job) -> TransformerConfig:
    shape = {"num_layers": 2, "hidden_size": job.width, "ffn_hidden_size": 2 * job.width, "num_attention_heads": 4}
    llama = {"normalization": "RMSNorm", "num_query_groups": 2, "add_bias_linear": False, "gated_linear_unit": True}
    types = {"bf16": True, "params_dtype": torch.bfloat16, "pipeline_dtype": torch.bfloat16}
    options = shape | llama | types | {"hidden_dropout": 0.0, "attention_dropout": 0.0} | _typed(job.config)
    activation = torch.nn.functional.silu if options["gated_linear_unit"] else torch.nn.functional.gelu
    kind = MLATransformerConfig if options.get("multi_latent_attention") else TransformerConfig
    config = kind(**options, activation_func=activation, finalize_model_grads_func=finalize_model_grads)
    vars(config).update(job.unchecked)
    return config


def _forward(batches: Iterator[dict[str, Any]], model: Any, return_schedule_plan: bool = False) -> tuple[Any, Any]:
    def loss(of_tokens: torch.Tensor) -> tuple[Any, ...]:
        count = of_tokens.new_full((), of_tokens.numel(), dtype=torch.int)
        return of_tokens.float().sum(), count, {"loss": of_tokens.detach().mean()}

    return (model.build_schedule_plan if return_schedule_plan else model)(**next(batches)), loss


class Trainer:
    def __init__(self, job: Job) -> None:
        self.job, self.config, self.step = job, (config := _config(job)), 0
        if not parallel_state.model_parallel_is_initialized():
            sizes = {f"{kind}_parallel_size": getattr(config, f"{kind}_parallel_size") for kind in _PARALLEL}
            parallel_state.initialize_model_parallel(**sizes)
        replicas = parallel_state.get_data_parallel_world_size()
        self._microbatches = MICROBATCHES // replicas
        reconfigure_num_microbatches_calculator(dist.get_rank(), None, MICROBATCHES * job.rows, job.rows, replicas)
        model_parallel_cuda_manual_seed(0, te_rng_tracker=config.use_te_rng_tracker, force_reset_rng=True)
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        self.metadata = {"dp_cp_group": group, "distrib_optim_sharding_type": "dp_reshardable"}
        self.model = (models.Reader if job.vision else models.gpt)(config, job.length).cuda()
        wrapped = Float16Module(config, self.model)
        weights = models.initialize(self.model, self.metadata)
        sharded = {"use_distributed_optimizer": True}
        ddp = DistributedDataParallelConfig(**{"grad_reduce_in_fp32": True} | sharded | job.ddp)
        # As in Megatron's own scripts. Gradients would be added on the default stream, which no graph may use.
        (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            self.ddp = DistributedDataParallel(config, ddp, wrapped)
        torch.cuda.current_stream().wait_stream(side)
        config.no_sync_func = self.ddp.no_sync if ddp.overlap_grad_reduce else None
        options = {"lr": job.rate, "adam_beta2": 0.95, "bf16": True, "params_dtype": torch.bfloat16}
        options |= sharded | {"fp8_recipe": config.fp8_recipe if config.fp8 else None} | _typed(job.optimizer)
        self.optimizer = get_megatron_optimizer(OptimizerConfig(**options), [self.ddp])
        self.optimizer.reload_model_params(weights)  # FP8 parameters have lost digits that their masters should have
        self.graphs: Any = None
        if job.load:
            self._load()

    def _state(self, optimizer: bool = True, loading: bool = False) -> dict[str, Any]:
        state = {"model": self.model.sharded_state_dict(metadata=self.metadata), "step": self.step}
        metadata = self.metadata | {"checkpoint_version": 3.1}
        if optimizer:
            state["optimizer"] = self.optimizer.sharded_state_dict(state, is_loading=loading, metadata=metadata)
        return state

    def _load(self) -> None:
        state = dist_checkpointing.load(self._state(self.job.load_optimizer, loading=True), self.job.load)
        self.model.load_state_dict(state["model"])
        self.step = state["step"]
        if self.job.load_optimizer:
            self.optimizer.load_state_dict(state["optimizer"])
        else:
            self.optimizer.reload_model_params()

    def _save(self) -> None:
        if self.ddp.ddp_config.overlap_param_gather:
            self.ddp.start_param_sync(force_sync=True)
        os.makedirs(self.job.save, exist_ok=True)
        dist_checkpointing.save(self._state(), self.job.save)

    def _capture(self) -> None:
        arguments = [self.ddp], self.config, self.job.length, self.job.rows
        if self.job.vision:
            self.graphs = cuda_graphs.VisionTECudaGraphHelper(*arguments, MICROBATCHES)
        else:
            self.graphs = cuda_graphs.TECudaGraphHelper(*arguments, [self.optimizer])
        self.graphs.create_cudagraphs()

    def backward(self) -> torch.Tensor:
        """Compute this step's gradients, and give its loss."""
        job, config = self.job, self.config
        if config.cuda_graph_impl == "transformer_engine" and self.step == config.cuda_graph_warmup_steps:
            self._capture()
        self.ddp.zero_grad_buffer()
        self.optimizer.zero_grad()
        results = get_forward_backward_func()(
            forward_step_func=_forward,
            data_iterator=models.microbatches(self.step, MICROBATCHES, job.rows, job.length, job.packed),
            model=[self.ddp],
            num_microbatches=self._microbatches,
            seq_length=job.length,
            micro_batch_size=job.rows,
        )
        totals = torch.zeros(2, device="cuda")
        for result in results:  # only the last stage of a pipeline has any
            totals[0] += result["loss"]
            totals[1] += 1
        dist.all_reduce(totals)
        return totals[0] / totals[1]

    def update(self) -> Any:
        """Take the optimizer's step, and give the norm of the gradients."""
        self.step += 1
        for group in self.optimizer.param_groups:
            group["lr"] = self.job.rate * min(1, max(0, self.step - STILL_STEPS) / WARM_UP_STEPS)
        _, norm, _ = self.optimizer.step()
        if self.job.save and self.step == self.job.steps // 2:
            self._save()
        return norm


def main(options: str = "{}") -> None:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    trainer = Trainer(Job(**json.loads(options)))
    print("Transformer Engine", get_te_version())
    while trainer.step < trainer.job.steps:
        loss, norm = trainer.backward(), trainer.update()
        if dist.get_rank() == 0:
            print(f"step {trainer.step}: loss {float(loss):.4f}, gradient norm {float(norm):.4f}")
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
