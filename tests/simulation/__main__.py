"""Plays random histories, or those of given seeds or files. `make simulate` runs it."""

import argparse
import itertools
import os
import random
import re
import sys
import time
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from multiprocessing import get_context
from pathlib import Path


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m simulation", description=__doc__)
    parser.add_argument("histories", nargs="*", help="seeds such as 7 or 0-99, or files of steps")
    parser.add_argument("--minutes", type=float, default=10, help="how long to play new seeds")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--show", action="store_true", help="print every history, and not only failures")
    parser.add_argument("--no-shrink", action="store_true")
    parser.add_argument("--keep-going", action="store_true", help="go on after a failure")
    parser.add_argument("--steps", action="store_true", help="list the steps and their arguments")
    options = parser.parse_args()
    try:
        options.histories = [seeds_or_story(given) for given in options.histories]
    except (OSError, ValueError) as error:
        parser.exit(2, f"{error}\n")
    return options


def seeds_or_story(given):
    if not (match := re.fullmatch(r"(\d+)(?:-(\d+))?", given)):
        read_story(Path(given))
        return [Path(given)]
    if not (seeds := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise ValueError(f"the range {given} holds no seed")
    return seeds


def histories(options):
    yield from itertools.chain(*options.histories)
    if not options.histories:
        end, first = time.monotonic() + 60 * options.minutes, random.randrange(10**6, 10**12)
        print(f"# new seeds, from {first} on")
        yield from itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(first))


def play_one(history):
    steps = read_story(history) if isinstance(history, Path) else history_of(history)
    return history, play(steps)


def outcomes(options):
    """Yield each history with its outcome. Only a few are begun ahead, so that a time limit holds."""
    waiting, running = histories(options), set()
    with ProcessPoolExecutor(options.jobs, get_context("fork")) as pool:
        while True:
            running |= {
                pool.submit(play_one, h) for h in itertools.islice(waiting, options.jobs - len(running))
            }
            if not running:
                return
            done, running = wait(running, return_when=FIRST_COMPLETED)
            yield from (future.result() for future in done)


def main():
    sys.stdout.reconfigure(line_buffering=True)
    options, began = parse_arguments(), time.monotonic()
    if options.steps:
        for heading, has_nodes in (("# On one node", False), ("\n# On several nodes", True)):
            names = [name for name in STEPS if is_for_nodes(name) == has_nodes]
            names.sort(key=lambda name: not name.startswith(("set_up", "new_run")))
            print(heading, *map(describe, names), sep="\n")
        return 0
    count = steps = failures = 0
    places = set()
    for history, outcome in outcomes(options):
        count, steps = count + 1, steps + len(outcome.played)
        if count % 100 == 0:
            print(f"# {count} so far, after {time.monotonic() - began:.0f} s")
        if outcome.failure:
            failures += 1
            print(f"\n# {history} fails after {time.monotonic() - began:.0f} s, at {outcome.place}")
            if outcome.place in places:
                print("#", outcome.failure.strip().splitlines()[-1][:300])
                continue
            places.add(outcome.place)
            outcome = outcome if options.no_shrink else shrink(outcome)
            print(outcome.transcript, *(f"# {line}" for line in outcome.failure.splitlines()), sep="\n")
            if not options.keep_going:
                break
        elif options.show:
            print(f"\n# {history} ends with the files {outcome.digest[:16]}\n{outcome.transcript}")
    print(f"\n# {count} histories with {steps} steps in {time.monotonic() - began:.0f} s; {failures} failed")
    return bool(failures)


if __name__ == "__main__":
    # The order of a set of strings must be the same in every process.
    if os.environ.get("PYTHONHASHSEED") != "0":
        fixed = {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        os.execve(sys.executable, sys.orig_argv, os.environ | fixed)
    from simulation.drawing import history_of
    from simulation.history import play, shrink
    from simulation.steps import STEPS, describe, is_for_nodes, read_story

    sys.exit(main())
