"""Whether the bare numbers in a series' names are steps. `model_3.pt` may be the third of an ensemble."""

import json
from collections.abc import Sequence

from ckptd.history.evidence import Evidence
from ckptd.layouts.counters import Numbered, have_trained_equally, rising_numbers
from ckptd.layouts.name_fields import pattern_for
from ckptd.layouts.names import is_named_best
from ckptd.layouts.part_names import words_in
from ckptd.model.files import Candidate, Naming
from ckptd.model.reasons import Reason, Why


def confirmed_keys(found: Sequence[Evidence]) -> set[str]:
    """Return the keys of the checkpoints with a bare number that is shown to count steps."""
    numbered = [each for each in found if each.candidate.name.naming is Naming.NUMBERED]
    whole = [each for each in numbered if each.description.has_weights]
    saves = [Numbered(_number(each), each.description) for each in whole]
    if not saves or have_trained_equally(saves):
        return set()
    if len(whole) > 1 and _highest_is_the_latest(whole, found):
        return {each.key for each in numbered}
    known = {each.key for each in whole if each.manifest.counts_steps}
    rising = rising_numbers(saves, bool(known), are_folders=whole[0].candidate.is_folder)
    keys = known | {each.key for each in whole if _number(each) in rising}
    if not keys:
        return keys
    # A damaged checkpoint has no counter to show.
    unread = (each for each in numbered if not each.manifest.reading or each.manifest.reading.findings)
    return keys | {each.key for each in unread}


def unconfirmed(candidate: Candidate) -> Reason:
    """Return the reason to keep it, with the setting that would allow pruning."""
    pattern = pattern_for(candidate.entries[0], candidate.is_folder, candidate.name.number or 0)
    entry = (
        f"{{name: {json.dumps(candidate.name.series)}, pattern: {json.dumps(pattern, ensure_ascii=False)}}}"
    )
    return Why.MAY_BE_NO_CHECKPOINT.reason(
        f"nothing says that its number is a step; if it is, set layouts: [{entry}]"
    )


def _number(evidence: Evidence) -> int:
    return evidence.candidate.name.number or 0


def _highest_is_the_latest(numbered: Sequence[Evidence], found: Sequence[Evidence]) -> bool:
    """Whether the trainer keeps a link or a copy under a name like `latest`, and that is the highest now."""
    highest = max(numbered, key=_number)
    counts = (
        each.description.counts
        for each in numbered
        if each.manifest.reading and not each.manifest.reading.findings
    )
    if len({each.weight_items for each in counts if each}) > 1:
        return False  # models of different sizes
    # Numbered folders with such a link are often whole runs.
    if highest.is_called_latest and not highest.candidate.is_folder:
        return True
    fixed = (each for each in found if each.has_fixed_name and each.origin is None)
    return any(_is_twin(each, highest) for each in fixed)


def _is_twin(fixed: Evidence, highest: Evidence) -> bool:
    entry = fixed.candidate.entries[0]
    if is_named_best(entry) or "final" in words_in(entry):
        return False
    if (crc := fixed.description.weights_crc) is not None:
        return crc == highest.description.weights_crc
    return fixed.manifest.signature is not None and fixed.manifest.signature == highest.manifest.signature
