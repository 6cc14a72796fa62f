"""The run of lightning_run.py on two ranks, under a strategy that saves a folder for each checkpoint.

The variants are "fsdp", "fsdp2", "deepspeed2" and "deepspeed3".
"""

import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from support.processes import on_ranks
from support.trainers import report_restored
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from runs.deepspeed_ranks import on_the_cpu
from runs.lightning_run import MONITORED, Regressor, fit


class CpuFSDP(FSDPStrategy):
    """Lightning refuses the class itself on a CPU. Saving and loading are inherited."""

    def _setup_model(self, model):
        return super()._setup_model(
            FullyShardedDataParallel(model, device_id=self.root_device, use_orig_params=True)
        )


class CpuDeepSpeed(DeepSpeedStrategy):
    """Skips Lightning's check for a CUDA device. Saving and loading are inherited."""

    def setup_environment(self):
        self.parallel_devices = [torch.device("cpu", rank) for rank in range(2)]
        DDPStrategy.setup_environment(self)


class ShardedRegressor(Regressor):
    def configure_model(self):
        fully_shard(self.model, mesh=self.device_mesh["data_parallel"])


def strategy_of(variant):
    if variant == "fsdp":
        return CpuFSDP(state_dict_type="sharded")
    if variant == "fsdp2":
        return ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    on_the_cpu()
    stage = int(variant.removeprefix("deepspeed"))
    return CpuDeepSpeed(
        stage=stage, allgather_bucket_size=1000, reduce_bucket_size=1000, process_group_backend="gloo"
    )


def weights_of(trainer):
    engine = trainer.strategy.model
    if getattr(trainer.strategy, "zero_stage_3", False):
        from deepspeed.utils import safe_get_full_fp32_param

        return {name: safe_get_full_fp32_param(weight) for name, weight in engine.module.named_parameters()}
    if isinstance(engine, FullyShardedDataParallel):
        with FullyShardedDataParallel.summon_full_params(engine):
            return {name: weight.detach().clone() for name, weight in engine.named_parameters()}
    return trainer.lightning_module.state_dict()


def train(out_dir, variant, save=None, report=None):
    torch.manual_seed(0)
    model = ShardedRegressor() if variant == "fsdp2" else Regressor()
    callbacks = [ModelCheckpoint(out_dir, save_top_k=-1, **MONITORED)]
    if report:
        note = LambdaCallback(
            on_train_start=lambda trainer, _: report_restored(
                report, trainer.global_step, weights_of(trainer)
            )
        )
        callbacks.append(note)
    fit(out_dir, callbacks, model, save, strategy=strategy_of(variant), devices=2, logger=False)


def main(out_dir, variant="fsdp"):
    on_ranks(2, train, out_dir, variant)


def restore(out_dir, save, report, variant="fsdp"):
    on_ranks(2, train, out_dir, variant, save, report)
