"""Home-made layout: weights-only Lightning checkpoints beside look-alike sample folders.

checkpoints/sample-epoch=E-step=S.ckpt cannot resume training. samples/ holds .pt files that
are generated data, not checkpoints. val_loss (lowest at epoch 2) is only in metrics.csv.
"""

import lightning as L
import torch

from runs.lightning_run import fit


class SampleWriter(L.Callback):
    def __init__(self, out_dir):
        self.out_dir = out_dir

    def write_samples(self, name):
        folder = self.out_dir / "samples" / name
        folder.mkdir(parents=True, exist_ok=True)
        rows = ["video_name,EF,rec_or_gen"]
        for fraction, kind in [(55, "rec"), (15, "gen")]:
            clip = f"clip0_ef{fraction}_nmfmax"
            torch.save({"video": torch.randn(4, 2, 4, 4)}, folder / f"{clip}.pt")
            rows.append(f"{clip},{fraction},{kind}")
        (folder / "metadata.csv").write_text("\n".join(rows) + "\n")

    def on_validation_epoch_end(self, trainer, pl_module):
        if not trainer.sanity_checking:
            name = f"sample-epoch={trainer.current_epoch}-step={trainer.global_step}"
            self.write_samples(name)
            trainer.save_checkpoint(self.out_dir / "checkpoints" / f"{name}.ckpt", weights_only=True)

    def on_fit_end(self, trainer, pl_module):
        self.write_samples("last")


def main(root):
    fit(root, [SampleWriter(root)], enable_checkpointing=False)
