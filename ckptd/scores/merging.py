"""Joins what several kinds of log say of one checkpoint. A trainer may write to all of them at once."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from ckptd.model.scores import LoggedSave, Metrics, score_words


def spellings(sources: Sequence[Collection[str]]) -> Iterator[dict[str, str]]:
    """Yield for each source its names, each with the spelling of the first source that has that score."""
    first: dict[tuple[str, ...], str] = {}
    for names in sources:
        counts = Counter(map(score_words, names))
        yield {
            name: first.setdefault(score_words(name), name) if counts[score_words(name)] == 1 else name
            for name in names
        }


def merge_answers(answers: Sequence[tuple[LoggedSave, Mapping[str, str]]]) -> LoggedSave:
    """Join answers that each come with their source's spellings. The first that has a score gives it."""
    if len(answers) == 1:
        return answers[0][0]
    scores: Metrics = {}
    sources, doubts = dict[str, str](), dict[str, str]()
    repeats: dict[str, tuple[float, ...]] = {}
    skipped, awaited, unclear = set[str](), set[str](), set[str]()
    for answer, spelling in reversed(answers):
        for own, name in spelling.items():
            if own in answer.scores:
                scores[name], sources[name] = answer.scores[own], answer.sources[own]
                repeats[name] = answer.repeats.get(own, ())
            if own in answer.doubts:
                doubts[name] = answer.doubts[own]
            if own in answer.unclear:
                unclear.add(name)
            (skipped if own in answer.skipped else awaited).add(name)
    return LoggedSave(
        scores, frozenset(skipped - awaited), frozenset(unclear - scores.keys()), doubts, sources, repeats
    )
