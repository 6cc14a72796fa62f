"""Looks into a folder that serves as a mirror, by the layout that the manual describes."""

import json
import shutil

from support.driving import cli, tend


def commits_in(mirror):
    """By the folder that holds its files, each commit of a run's mirror."""
    records = sorted(mirror.glob("ckptd-mirror/records/commit-*.json"))
    commits = (json.loads(path.read_text()) for path in records)
    return {mirror / "ckptd-mirror/saves" / commit["identifier"]: commit for commit in commits}


def mirrored_steps(mirror):
    return sorted(commit["step"] for commit in commits_in(mirror).values())


def folder_of(mirror, step):
    (folder,) = (folder for folder, commit in commits_in(mirror).items() if commit["step"] == step)
    return folder


def send(run, mirror, **settings):
    """As `run --once` would. Settings of the mirror's keep rules start with `m_`."""
    settings = {
        name.replace("m_", "mirror__keep__", 1) if name.startswith("m_") else name: value
        for name, value in settings.items()
    }
    return tend(run, mirror__to=str(mirror), export="none", **settings)


def resume(run, mirror, *flags):
    return cli("resume", run, "--mirror", mirror, "--hold", "0", *flags)


def lose(run):
    shutil.rmtree(run)
    return run
