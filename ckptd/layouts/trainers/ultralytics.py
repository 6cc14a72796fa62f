"""ultralytics: `last.pt`, `best.pt` and `epochN.pt`, each with a whole pickled module."""

from dataclasses import replace

from ckptd.formats.values import mapping
from ckptd.layouts.layout import Layout
from ckptd.layouts.save import Save
from ckptd.model import Description, Metric


def _claims(save: Save) -> bool:
    return mapping(save.sole_tree).keys() >= {"best_fitness", "ema", "train_args"}


def _refine(save: Save, description: Description) -> Description:
    own = Metric("fitness", "max") if "fitness" in description.metrics else None
    return replace(description, own_metric=own, knows_its_files=True)


LAYOUT = Layout("ultralytics", _claims, _refine, tested=False)
