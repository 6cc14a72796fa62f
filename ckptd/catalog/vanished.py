"""What stays on record of a checkpoint that has gone without ckptd having deleted it."""

import math

from ckptd.discover.spelling import save_name
from ckptd.model.records import Annotation, Manifest
from ckptd.model.scores import Metrics, merge_scores
from ckptd.model.structs import replace
from ckptd.store.journal import JournalEntry


def vanished_entry(manifest: Manifest, said: Annotation | None) -> JournalEntry:
    names = tuple(dict.fromkeys(member.name.partition("/")[0] for member in manifest.members))
    entry = JournalEntry(
        manifest.missing_since or 0,
        "vanished",
        names or (manifest.key,),
        identity=manifest.identity,
        signature=manifest.signature,
    )
    if not (reading := manifest.reading) or not manifest.identity or (said and said.rejected):
        return entry
    if manifest.went_nonfinite or any(nonfinite.certain for nonfinite in reading.nonfinite):
        return entry
    named: Metrics = {}
    step = reading.description.step
    if save := save_name(names[0], manifest.members[0].name != names[0]):
        named = {name: score for name, score in save.metrics if score and math.isfinite(score)}
        step = step if save.step is None else save.step
    logged = manifest.current_sighting.logged_scores.values() if manifest.current_sighting else ()
    scores = merge_scores(named, *logged, reading.description.metrics, said.scores if said else {})
    return replace(entry, step=step).of_a_good_save(manifest.series, scores)
