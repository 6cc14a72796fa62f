"""Says where a checkpoint's score came from."""

from collections.abc import Iterable

from ckptd.model.checkpoint import Checkpoint, Location
from ckptd.model.scores import score_words

_NAME, _FILES = "the save's name", "the save's own files"
IN_THE_SAVE = frozenset({_NAME, _FILES})


def score_sources(save: Checkpoint) -> dict[str, str]:
    """Return the source of each of its scores, by name."""
    sighting = save.manifest.current_sighting
    remembered = sighting.logged_scores.values() if sighting else ()
    # In the order in which they override one another.
    sources: list[tuple[Iterable[str], str]] = [
        (dict(save.candidate.name.metrics), _NAME),
        *((scores, "a log that was read earlier") for scores in remembered),
        *(([name], log) for name, log in save.logged_in.items()),
        (save.description.metrics, _FILES),
        (save.annotation.scores if save.annotation else {}, "`ckptd score`"),
    ]
    by_words = {score_words(name): source for scores, source in sources for name in scores}
    elsewhere = "the mirror" if save.location is Location.MIRROR else "the trainer's list of saves"
    return {name: by_words.get(score_words(name), elsewhere) for name in save.metrics}
