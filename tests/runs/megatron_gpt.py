"""A tiny GPT that Megatron's own training code builds, saves and loads: iter_0000001 to iter_0000006.

The variant is its `--ckpt-format`, and then any further flags. Its forward pass needs a GPU, so the
gradients are random.
"""

import sys
import typing
from unittest import mock

import torch
import typing_extensions
from support.processes import on_ranks
from support.trainers import report_restored

# This is all that Megatron needs of Python 3.12.
with mock.patch.object(typing, "override", typing_extensions.override, create=True):
    from megatron.core import parallel_state
    from megatron.core.enums import ModelType
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.utils import unwrap_model
    from megatron.training import argument_utils, arguments, checkpointing, global_vars, initialize, training

FLAGS = (
    "--num-layers 2 --hidden-size 24 --num-attention-heads 2 --seq-length 8 --max-position-embeddings 8"
    " --micro-batch-size 1 --train-iters 6 --lr 0.01 --save-interval 1 --eval-iters 0 --eval-interval 10"
    " --mock-data --tokenizer-type NullTokenizer --vocab-size 63 --disable-bias-linear --no-load-rng"
    " --transformer-impl local --distributed-backend gloo --use-distributed-optimizer"
    " --use-cpu-initialization --no-gradient-accumulation-fusion --no-masked-softmax-fusion"
    " --no-persist-layer-norm --no-rope-fusion --no-one-logger"
)


class OnTheCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.Tensor.type and len(args) == 1:
            return function(*args).replace("torch.", "torch.cuda.")
        if "cuda" in str((kwargs or {}).get("device")):
            kwargs = kwargs | {"device": "cpu"}
        return function(*args, **(kwargs or {}))


def put_cuda_on_the_cpu():
    """Megatron asks for a CUDA device wherever it makes a tensor."""
    OnTheCpu().__enter__()
    torch.cuda.current_device = lambda: "cpu"
    for name in ("synchronize", "current_stream", "Stream", "stream"):
        setattr(torch.cuda, name, mock.MagicMock())
    torch.cuda.get_device_properties = lambda _: mock.Mock(major=10)
    torch.cuda.get_rng_state, torch.cuda.set_rng_state = torch.get_rng_state, torch.set_rng_state


def build(out_dir, form, flags):
    put_cuda_on_the_cpu()
    torch.use_deterministic_algorithms(True)  # which fills the padding that Megatron leaves unset with NaN
    sys.argv = ["gpt", *FLAGS.split(), f"--ckpt-format={form}", f"--save={out_dir}", *flags]
    parsed = arguments.parse_and_validate_args()
    model_config = argument_utils.gpt_config_from_args(parsed)
    config = argument_utils.pretrain_cfg_container_from_args(parsed, model_config)
    global_vars.set_run_config(config)
    parallel_state.initialize_model_parallel(
        parsed.tensor_model_parallel_size,
        parsed.pipeline_model_parallel_size,
        expert_model_parallel_size=parsed.expert_model_parallel_size,
    )
    initialize.initialize_megatron(allow_no_cuda=True, training=True, skip_dependency_compilation=True)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    return training.setup_model_and_optimizer(
        ModelType.encoder_or_decoder, cfg_container=config, pg_collection=groups
    )


def learn(models, optimizer, scheduler):
    for parameter in models[0].parameters():
        parameter.main_grad.normal_()
    optimizer.step()
    scheduler.step(1)


def train(out_dir, form, flags):
    parts = build(out_dir, form, flags)
    for step in range(1, 7):
        learn(*parts)
        checkpointing.save_checkpoint(step, *parts, 0)


def load(out_dir, report, form, flags):
    parts = build(out_dir, form, flags)
    learn(*parts)  # without Apex, its optimizer has no state to load into before the first step
    global_vars.get_args().load = global_vars.get_run_config().checkpoint.load = str(out_dir)
    step, _ = checkpointing.load_checkpoint(*parts)
    # Its saves stack the layers and rename them. This weight keeps its name, and is never split.
    parameters = unwrap_model(parts[0][0]).named_parameters()
    report_restored(
        report, step, {name: parameter for name, parameter in parameters if "position_embeddings" in name}
    )


def main(out_dir, form="torch_dist", *flags):
    on_ranks(2, train, out_dir, form, flags)


def restore(out_dir, save, report, form="torch_dist", *flags):
    """It loads what its trackers name."""
    on_ranks(2, load, out_dir, report, form, flags)
