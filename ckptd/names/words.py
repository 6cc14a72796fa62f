"""Every word that has a meaning in a file's name. Only whole words count.

The comment above each group states all that its words can do. None can delete a save: see
`ckptd.history.succession`.
"""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These say what a number counts. They allow pruning that the contents do not contradict.
STEP_WORDS = _words("step iter iteration update")
EPOCH_WORDS = _words("epoch ep")
UNIT_WORDS = STEP_WORDS | _words("epoch epochs iters iterations steps updates")
CHECKPOINT_WORDS = _words("checkpoint ckpt chkpt snapshot")

# These make a decimal number a score, so that it does not name a run.
SCORE_WORDS = _words(
    "loss acc accuracy score metric f1 auc auroc psnr ssim fid bleu rouge wer cer ppl perplexity reward "
    "error mae mse rmse iou miou map dice fitness top1 top5"
)
SPLIT_WORDS = _words("eval test train val valid validation")

# These only keep. A fixed name is overwritten, a number after an identity is no step, and a copy is wanted.
LATEST_WORDS = _words("last latest")
FIXED_WORDS = LATEST_WORDS | _words("best final")
IDENTITY_WORDS = _words(
    "block chunk class client cv dim ensemble exp expert fold gpu head id idx job k layer level member n "
    "node of part rank run seed shard size split stage task trial user v version worker"
)
COPY_WORDS = _words(
    "archive average averaged avg backup bak copy export exported keep merged milestone old orig release"
)

# These say which part of a save a file is. They join files into one save, and choose its main file.
WEIGHT_WORDS = CHECKPOINT_WORDS | _words("checkpoints ckpts model models net nets network params weights")
OPTIMIZER_WORDS = _words("opt optim optims optimizer optimizers optimiser optimisers pdopt")
STATE_WORDS = OPTIMIZER_WORDS | _words("state states")
BOOKKEEPING_WORDS = _words("dataloader meta metadata rng sampler scaler scheduler")
MARKER_WORDS = _words("complete completed done finished success")
LEAD_WORDS = _words("actor agent g gen generator policy student")  # the model that a trainer is run for
ADVERSARY_WORDS = _words("critic d dis disc discriminator")
HELPER_WORDS = ADVERSARY_WORDS | _words("ema ref target teacher value")
PART_WORDS = LEAD_WORDS | HELPER_WORDS | _words("backbone dec decoder enc encoder head")
FILLER_WORDS = _words(
    "bin dict extra json lr pkl pt pth rank safetensors train trainer training txt yaml yml"
)

# These say nothing of which run a save is from, so the name of a series leaves them out.
MODEL_WORDS = CHECKPOINT_WORDS | _words("model weights state dict full pytorch training")
GENERIC_WORDS = MODEL_WORDS | OPTIMIZER_WORDS | _words("ema rng scaler scheduler trainer")

# These keep a file that holds no counter. They hide one only if its name has no other word of its own.
STAGING_WORDS = _words("tmp temp partial")
SAMPLE_WORDS = _words(
    "activations buffer cache embeddings features gradients grads latents logits pred predictions preds "
    "rollouts sample samples"
)
# The same, but these also turn up among the settings that a model's name lists.
SETTING_WORDS = _words("batch grad output outputs")

# These say that a file which is not recognised is no save either, so that it does not stop a first start.
DATA_WORDS = SAMPLE_WORDS | _words(
    "assets cached chunk corpus dataset datasets mlruns shard shards stats tokenized vocab"
)
VAGUE_DATA_WORDS = _words("batch data grad images labels tokens")
INPUT_WORDS = _words("init pretrained")
TUNED_WORDS = _words("fine finetune finetuned ft trained tuned")
LOG_WORDS = _words(
    "code config configs core err job log logs metrics out slurm src stderr stdout tb tensorboard "
    "tokenizer venv wandb"
)
# These mark what people and evaluators put into a save, so that later saves need not have it.
NOTE_WORDS = _words(
    "best eval evaluation events keep log logs metric metrics note notes pred predictions preds readme "
    "result results sample samples score scores synced uploaded"
)

# These mark a folder in which to look for saves, and the model that a trainer leaves beside them.
FOLDER_WORDS = _words("checkpoint checkpoints chkpt ckpt ckpts saved saves snapshots")
LOADER_WORDS = _words("adapter diffusion flax lora model pytorch tf weights")
OUTCOME_WORDS = LOADER_WORDS | TUNED_WORDS | _words("ema merged saved swa")
BASE_WORDS = INPUT_WORDS | (HELPER_WORDS - {"ema"}) | _words("base reference")
