"""Runs of a given age, and the report on them."""

import time

from support.driving import cli
from support.saves import set_mtime, write_run

DAY = 86400


def aged(run, history="10:0.5 20:0.2 30:0.4 40:0.6 50:0.7 60:0.8", age=5 * DAY, **options):
    """A run that has saved once a minute, for the last time `age` seconds ago."""
    words = history.split()
    for index, word in enumerate(words):
        before = set(run.iterdir()) if run.exists() else set()
        for save in set(write_run(run, word, **options).iterdir()) - before:
            set_mtime(save, time.time() - age - 60 * (len(words) - 1 - index))
    return run


def report(*arguments):
    result = cli("report", *arguments, "--json", "--settle", 0)
    assert result.code == 0, result.err
    return result.json


def row_of(run, *flags):
    (row,) = report(run, *flags)["runs"]
    return row


def saving(document, name):
    return next(found for found in document["savings"] if found["name"] == name)
