"""fairseq-train on a tiny LSTM: 14 updates in epochs of four, with a save at every second update.

The variant is its `--checkpoint-suffix`.
"""

import dataclasses
import functools
import os
import sys
from unittest import mock

import numpy as np
import torch
from support.trainers import report_restored

# fairseq is older than Python 3.11, which refuses a default that cannot be hashed, and than torch's
# default of loading only weights.
os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
# fairseq can do without these, and their classes cannot take that change.
sys.modules["deepspeed"] = sys.modules["wandb"] = None
with mock.patch("dataclasses.dataclass", functools.partial(dataclasses.dataclass, unsafe_hash=True)):
    from fairseq import checkpoint_utils, options
    from fairseq.data import Dictionary, LanguagePairDataset
    from fairseq.dataclass.utils import convert_namespace_to_omegaconf
    from fairseq.tasks import LegacyFairseqTask, register_task
    from fairseq_cli import train


class Pairs(LanguagePairDataset):
    def batch_by_size(self, indices, **limits):
        """fairseq's own needs a compiled module that its source package cannot build."""
        return np.array_split(indices, 4)


@register_task("copying")
class Copying(LegacyFairseqTask):
    source_dictionary = target_dictionary = Dictionary()

    def load_dataset(self, split, **options):
        words = list(torch.randint(2, 4, (16, 6), generator=torch.Generator().manual_seed(0)))
        sizes, known = [6] * len(words), self.source_dictionary
        self.datasets[split] = Pairs(words, sizes, known, words, sizes, known)


def run(out_dir, suffix, *flags):
    fixed = (
        "--task copying --arch lstm --encoder-embed-dim 8 --decoder-embed-dim 8 --decoder-out-embed-dim 8"
        " --optimizer adam --lr 0.01 --batch-size 4 --num-workers 0 --cpu --max-update 14 --log-format none"
        " --save-interval-updates 2 --keep-best-checkpoints 1"
    )
    words = [*fixed.split(), f"--save-dir={out_dir}", f"--checkpoint-suffix={suffix}", *flags]
    arguments = options.parse_args_and_arch(options.get_training_parser(), words)
    train.main(convert_namespace_to_omegaconf(arguments))


def main(out_dir, suffix=""):
    run(out_dir, suffix)


def restore(out_dir, save, report, suffix=""):
    load = checkpoint_utils.load_checkpoint

    def load_and_note(config, trainer, **options):
        load(config, trainer, **options)
        report_restored(report, trainer.get_num_updates(), trainer.get_model().state_dict())
        sys.exit()

    with mock.patch.object(checkpoint_utils, "load_checkpoint", load_and_note):
        # It adds the suffix to this name too, and starts from scratch if it then finds no such file.
        run(out_dir, suffix, f"--restore-file={str(save).removesuffix(f'{suffix}.pt')}.pt")
