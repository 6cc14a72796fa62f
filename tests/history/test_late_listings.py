"""Hosts that see a trainer's saves late, as through NFS's caches, must not take that for a rollback."""

import random
import time
from itertools import product

from support.building import NOW, START, evidence
from support.driving import resumed, tend
from support.saves import save_folder_at, write_run

from ckptd.catalog.run import Run
from ckptd.history.changes import detect_changes
from ckptd.history.digests import apply_result
from ckptd.history.series import judge_series
from ckptd.model.files import Member, ReadOptions
from ckptd.model.structs import replace
from ckptd.resume.target import locate

STEPS, FILES = (1, 2, 3), ("model.pt", "optimizer.pt")
# Each file is begun at one moment and finished at the next.
MOMENTS = 2 * len(FILES)
SAVES = {step: evidence(str(step)) for step in STEPS}
WHOLE = {step: save.manifest.reading for step, save in SAVES.items()}


def file_at(step, index, moment):
    """One file of a save as it was at a moment of training, or None before it was begun."""
    begun = (step - 1) * MOMENTS + 2 * index
    written, name = min(moment, begun + 1), f"step_{step}.pt/{FILES[index]}"
    member = Member(name=name, size=1 + written - begun, mtime_ns=(START + written) * 10**9, inode=begun)
    return member if moment >= begun else None


class Host:
    """Its cache has each file as it was at some moment, and goes forward for each at its own pace."""

    def __init__(self):
        self.cached, self.manifests = dict.fromkeys(product(STEPS, range(len(FILES))), -1), {}

    def scan(self, moment, chance):
        self.cached = {file: chance.choice([old, moment]) for file, old in self.cached.items()}
        self.saves = {step: save for step in STEPS if (save := self._save(step, moment))}
        found = {save.key: save for save in self.saves.values()}
        self.manifests |= {new.key: new for new in detect_changes(found, self.manifests, START + moment)}
        for step, save in self.saves.items():
            manifest = self.manifests[save.key]
            if save.size == MOMENTS and not manifest.reading:
                self.manifests[save.key] = apply_result(manifest, WHOLE[step], lambda _: False, NOW)

    def _save(self, step, moment):
        files = (file_at(step, index, self.cached[step, index]) for index in range(len(FILES)))
        if not (members := tuple(filter(None, files))):
            return None
        # A guard's link gives a finished save a new ctime.
        is_linked = moment > step * MOMENTS + 1
        changed = START + moment if is_linked else members[-1].mtime_ns / 1e9
        return replace(SAVES[step].candidate, members=members, changed=changed, is_folder=True)

    def order(self):
        found = [
            replace(SAVES[step], candidate=save, manifest=self.manifests[save.key])
            for step, save in self.saves.items()
        ]
        return [(save.step, save.superseded_by) for save in judge_series(found, NOW)]


def test_no_way_of_seeing_saves_late_makes_a_rollback():
    for seed in range(40):
        chance, owner, reader = random.Random(seed), Host(), Host()
        for moment in range((len(STEPS) + 1) * MOMENTS):
            # The owner's manifests reach the reader one by one, and late too.
            reader.manifests |= {
                key: known for key, known in owner.manifests.items() if chance.random() < 0.2
            }
            for host in (owner, reader):
                host.scan(moment, chance)
                assert host.order() == [(step, None) for step in sorted(host.saves, reverse=True)], seed


def test_a_save_whose_files_are_seen_to_end_after_the_next_is_no_rollback(run, monkeypatch):
    tend(write_run(run, "16", save_folder_at))
    for step in (17, 18):
        time.sleep(0.02)  # a file's times have a coarse clock
        save_folder_at(run, step)

    def scan_showing(stale):
        """`stale` gives, by step, the files that a cache shows in place of a save's real ones."""

        def refresh(self, listing, *rest, real=Run.refresh):
            saves = [
                replace(save, members=stale.get(save.name.step, tuple)(save.members))
                for save in listing.candidates
            ]
            real(self, replace(listing, candidates=tuple(saves)), *rest)

        with monkeypatch.context() as patch:
            patch.setattr(Run, "refresh", refresh)
            locate(run, ReadOptions()).runs[0].try_flush()

    def by_age(files):
        return sorted(files, key=lambda file: file.mtime_ns)

    def half(file):
        return file._replace(size=file.size // 2, mtime_ns=file.mtime_ns - 1)

    scan_showing({17: lambda files: (half(by_age(files)[0]),), 18: lambda files: (by_age(files)[0],)})
    scan_showing({17: lambda files: (by_age(files)[0], by_age(files)[-1]._replace(size=1))})
    assert resumed(run) == "step_18" and not tend(run).problems


def test_the_times_of_a_copy_do_not_undo_a_real_rollback():
    before = [evidence("900:unread:seq=1:at=0"), evidence("200:unread:seq=2:at=60", 1)]
    after = [evidence("900:at=501", 2), evidence("200:at=500", 3)]
    changes = detect_changes({e.key: e.candidate for e in after}, {e.key: e.manifest for e in before}, NOW)
    found = [replace(new, manifest=manifest) for new, manifest in zip(after, changes, strict=True)]
    assert [save.step for save in judge_series(found, NOW)] == [200, 900]
