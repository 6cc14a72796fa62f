"""What ckptd measures of a checkpoint in order to see training go wrong, and what it concludes.

These are stored as JSON, so no field may be renamed and a new one needs a default.
"""

from msgspec import Struct

SAMPLE_ITEMS = 128


class Peak(Struct, frozen=True):
    """The largest magnitude among the weights, or among one kind of optimizer moment."""

    value: float
    tensor: str


class Sample(Struct, frozen=True):
    """The same few items of some weight matrices in every checkpoint."""

    layout: str  # a hash of the tensors' names and shapes; only samples with the same one compare
    names: tuple[str, ...]
    values: bytes  # SAMPLE_ITEMS little-endian float32 for each name


class WeightStatistics(Struct, frozen=True):
    """What a reading has measured. A probe gives the sample, and a full reading gives the peaks too."""

    sample: Sample | None = None
    peaks: dict[str, Peak] = {}


class Training(Struct, frozen=True):
    """What one checkpoint shows of whether it has been trained. A hash is None if none could be taken."""

    weights: str | None  # a hash that changes if any weight does
    moments: str | None  # a hash of a few moments; None if the learning rate is zero
    does_nothing: str | None = None  # why the weights have no effect


class Unchanged(Struct, frozen=True):
    """The weights of a series' first checkpoint, which all the later ones have had too."""

    weights: str
    moments: str | None  # of the latest
    step: int
    saves: int = 1
    is_optimizing: bool = False  # the moments have changed, and the learning rate is not zero


class Update(Struct, frozen=True):
    """How far each sampled tensor moved between two checkpoints, and over how many steps."""

    steps: int
    sizes: tuple[float, ...]
    moved: float  # the share of the sampled items that changed


class Suspicion(Struct, frozen=True):
    """One episode of suspect checkpoints. It began after `healthy_step`."""

    identifier: str
    step: int
    healthy_step: int
    sequence: int  # of the first suspect checkpoint
    message: str
    is_untrained: bool = False  # it is worked out anew each time, so it ends with the first trained save


class Health(Struct, frozen=True):
    """One checkpoint's figures, with all that the next one needs of earlier ones, which may be pruned."""

    signature: str
    step: int
    sequence: int
    ordinal: int = 0  # how many sound checkpoints came before it
    step_before: int | None = None
    # Only the newest few keep these two.
    sample: Sample | None = None
    updates: tuple[Update, ...] = ()  # the largest so far, and then the last three
    peaks: tuple[dict[str, float], ...] = ()  # the highest so far, and then the last three
    has_own_peaks: bool = False
    losses: dict[str, float] = {}
    highest_losses: dict[str, float] = {}  # of all the earlier ones
    score: float | None = None  # by the ranking metric, where a rule is set on that
    earlier_scores: tuple[float, ...] = ()
    has_alarm: bool = False
    since_alarm: int | None = None  # how many checkpoints ago the last alarm was
    suspicions: tuple[Suspicion, ...] = ()
    # It has one of these two, once its weights have been hashed.
    unchanged: Unchanged | None = None
    has_changed: bool = False
