"""Names with a word such as `tmp` or `samples`, which may mark a file or may just be a run's name."""

from collections import defaultdict
from collections.abc import Mapping

from ckptd.model.files import DEFAULT_SERIES, CheckpointName, NameFacts
from ckptd.names.words import GENERIC_WORDS, SAMPLE_WORDS, SETTING_WORDS, SPLIT_WORDS, STAGING_WORDS

_DOUBTFUL_WORDS = STAGING_WORDS | SAMPLE_WORDS | SETTING_WORDS


def doubtful_word(series: str) -> str | None:
    return next((word for word in series.split("_") if word.lower() in _DOUBTFUL_WORDS), None)


def has_own_words(series: str) -> bool:
    return not set(series.lower().split("_")) <= _DOUBTFUL_WORDS | GENERIC_WORDS | SPLIT_WORDS


def unfinished(names: Mapping[str, CheckpointName], facts: NameFacts) -> dict[str, CheckpointName]:
    """Return those that are a sibling's name with `tmp`, and a lone one that has no other word."""
    counters: dict[str, set[int]] = defaultdict(set)
    for name in names.values():
        counters[name.series].update([] if name.counter is None else [name.counter])

    def is_staging(series: str) -> bool:
        finished = "_".join(word for word in series.split("_") if word.lower() not in STAGING_WORDS)
        if finished == series:
            return False
        sibling = counters.get(finished or DEFAULT_SERIES)
        if sibling is not None and (sibling or not counters[series]):
            return True
        return len(counters[series]) < 2 and not (has_own_words(series) or facts.series.get(series))

    staging = set(filter(is_staging, counters))
    return {entry: name for entry, name in names.items() if name.series in staging}
