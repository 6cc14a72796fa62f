"""Makes one candidate of the entries that were written together, such as `G_100.pth` and `D_100.pth`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from ckptd.layouts.inferred import is_a_series
from ckptd.layouts.names import is_named_best, role_words
from ckptd.layouts.pairing import Part, Relation, Slot, relation_of, slot_of
from ckptd.layouts.part_names import is_named_optimizer, split_suffix
from ckptd.model.files import Candidate, Footprint, NameFacts, Naming

# With more series than this in one folder, comparing each with each would take too long.
_MOST_SERIES = 50


@dataclass
class Joined:
    """A run's candidates after joining, and the pairs of series that stay apart though they run abreast."""

    candidates: list[Candidate] = field(default_factory=list)
    partners: list[tuple[str, str]] = field(default_factory=list)


def join_parts(candidates: Sequence[Candidate], facts: NameFacts, has_latest: bool) -> Joined:
    """Join the candidates, and drop the inferred ones that belong to no series. This adds to `facts`."""
    parts = _parts_of(candidates)
    if not any(candidate.name.is_inferred for candidate in candidates) and not _share_a_number(parts):
        return Joined(list(candidates))
    joined, groups = Joined(), list[list[Part]]()
    for part in sorted(parts, key=lambda part: part.rank):
        mains = [group for group in groups[:_MOST_SERIES] if group[0].has_weights]
        # Where two runs share a folder, a part belongs to the one whose name is most like its own.
        for group in sorted(mains, key=lambda group: len(group[0].words ^ part.words)):
            relation = _relation(group[0], part, facts)
            if relation in (Relation.TOGETHER, Relation.TOGETHER_SO_FAR):
                group.append(part)
                break
            if relation is Relation.PARTNERS and (part.has_weights or part.has_optimizer):
                joined.partners.append((group[0].first.name.series, part.first.name.series))
        else:
            groups.append([part])
    for group in _that_are_series(groups, facts, has_latest):
        joined.candidates += _saves_of(group) if group[1:] else group[0].candidates
    placed = {entry for candidate in joined.candidates for entry in candidate.entries}
    joined.candidates += [c for c in candidates if not c.name.is_inferred and c.entries[0] not in placed]
    return joined


def _parts_of(candidates: Sequence[Candidate]) -> list[Part]:
    inferred = {_full_name(save) for save in candidates if save.name.is_inferred}
    numbered = {
        save.name.series
        for save in candidates
        if save.name.naming is not Naming.FIXED and not save.name.is_inferred
    }
    parts: dict[str, Part] = {}
    for candidate in candidates:
        name = candidate.name.series
        # `latest_G.pth` has a known name, and yet belongs with `20_G.pth`.
        if candidate.name.is_inferred or (
            inferred and name not in numbered and _full_name(candidate) in inferred
        ):
            name = _full_name(candidate)
        elif "opt" in candidate.entries[0].lower() and all(map(is_named_optimizer, candidate.entries)):
            name += " optimizer"  # its words are no part of its series' name
        parts.setdefault(name, Part(name)).candidates.append(candidate)
    return list(parts.values())


def _full_name(candidate: Candidate) -> str:
    """Return its series with all else that may tell it from a known one: its folder, role and suffix."""
    folder, _, entry = candidate.entries[0].rpartition("/")
    suffix = "/" if candidate.is_folder else split_suffix(entry)[1]
    return " ".join([f"{folder}/{candidate.name.series}", *sorted(role_words(entry)), suffix])


def _share_a_number(parts: list[Part]) -> bool:
    numbers = [number for part in parts for number in part.by_number] if parts[1:] else []
    return len(set(numbers)) < len(numbers)


def _relation(main: Part, other: Part, facts: NameFacts) -> Relation:
    pair = " + ".join(sorted([main.name, other.name]))
    if pair in facts.together:
        return Relation.TOGETHER if facts.together[pair] else Relation.APART
    relation = relation_of(main, other)
    if relation is not Relation.TOGETHER and pair in facts.partners:
        # Pruning may have left one shared step. Joined, the last save of the shorter series would be surplus.
        return Relation.PARTNERS
    if relation in (Relation.TOGETHER, Relation.APART):
        facts.together[pair] = relation is Relation.TOGETHER
    elif relation is Relation.PARTNERS and len(main.by_number.keys() & other.by_number.keys()) > 1:
        facts.partners[pair] = True
    return relation


def _that_are_series(groups: list[list[Part]], facts: NameFacts, has_latest: bool) -> Iterator[list[Part]]:
    """Yield the groups that are checkpoints. Beside a known series, an inferred one may be copies of it."""
    known = [group for group in groups if not all(part.first.name.is_inferred for part in group)]
    yield from known
    is_taken = any(group[0].by_number and group[0].has_weights for group in known)
    names = {group[0].first.name.series for group in known if group[0].by_number}
    inferred = [group for group in groups if not any(group is known_group for known_group in known)]
    for group in sorted(
        inferred, key=lambda group: (not facts.series.get(group[0].name), not group[0].by_number)
    ):
        main = group[0]
        if (main.by_number and main.first.name.series in names) or "/" in main.first.entries[0]:
            continue
        if not facts.series.get(main.name):
            saves = _saves_of(group) if group[1:] else main.candidates
            specimen = Part(main.name, saves).specimen
            has_twin = has_latest or any(
                candidate.name.naming is Naming.FIXED and not is_named_best(candidate.key)
                for candidate in saves
            )
            if is_taken or not (
                specimen and specimen.description.has_weights and is_a_series(saves, has_twin)
            ):
                continue
        if main.by_number:
            facts.series[main.name] = True
            names.add(main.first.name.series)
        yield group


def _saves_of(group: list[Part]) -> list[Candidate]:
    """Return a candidate for each step. A side file that is alone at its step is left out."""
    series, slots = group[0].first.name.series, defaultdict[Slot, dict[str, Candidate]](dict)
    saves = []
    for part in group:
        for candidate in part.candidates:
            slot = slot_of(candidate)
            is_replaced = isinstance(slot, int) and part.by_number[slot] is not candidate
            if not is_replaced and part.name not in slots[slot]:
                slots[slot][part.name] = candidate
            elif not candidate.name.is_inferred:  # a second one at that step
                saves.append(replace(candidate, name=replace(candidate.name, series=series)))
    essential = {part.name for part in group if part.has_weights or part.has_optimizer}
    for slot, found in slots.items():
        is_essential = essential & found.keys() if isinstance(slot, int) else group[0].name in found
        if is_essential or not all(save.name.is_inferred for save in found.values()):
            saves.append(joined_candidate(list(found.values()), series))
    return saves


def joined_candidate(parts: Sequence[Candidate], series: str) -> Candidate:
    """Return one candidate with the entries of all. The first gives it its key."""
    main = parts[0]
    is_stepped = main.name.naming is Naming.NUMBERED and any(p.name.naming is Naming.STEPPED for p in parts)
    is_link = any(part.is_link for part in parts)
    footprints = [] if is_link else [part.footprint for part in parts]
    return replace(
        main,
        name=replace(
            main.name,
            series=series,
            naming=Naming.STEPPED if is_stepped else main.name.naming,
            metrics=tuple(score for part in reversed(parts) for score in part.name.metrics),
            is_inferred=all(part.name.is_inferred for part in parts),
            has_parts=True,
        ),
        entries=tuple(e for part in sorted(parts, key=lambda p: not p.is_folder) for e in part.entries),
        is_folder=any(part.is_folder for part in parts),
        members=tuple(sorted(member for part in parts for member in part.members)),
        changed=max(part.changed for part in parts),
        footprint=Footprint(
            sum(footprint.bytes for footprint in footprints),
            sum(footprint.inodes for footprint in footprints),
            tuple(shared for footprint in footprints for shared in footprint.shared),
        ),
        listing_error=next(filter(None, (part.listing_error for part in parts)), None),
        is_link=is_link,
    )
