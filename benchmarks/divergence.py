"""python -m benchmarks.divergence FOLDER SEED...: how often ckptd suspects small real runs, faulty or not.

Each run's saves are fed one at a time to the daemon's engine, with keep-latest 3 and no log. The runs are
trained into FOLDER unless they are there already, which takes about three minutes for each seed.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

TESTS = Path(__file__).parent.parent / "tests"


def outcome(source: Path) -> tuple[bool, bool, str]:
    """Return whether a suspicion arose, whether a healthy save is left, and the first message."""
    from support.driving import reconciler_of, settle
    from support.saves import steps_in

    truth, messages = json.loads((source / "truth.json").read_text()), list[str]()
    with tempfile.TemporaryDirectory(dir=source.parent) as folder:
        engine = reconciler_of(Path(folder), latest=3, export="none")
        for save in sorted(source.glob("*.pt"), key=os.path.getmtime):
            name = Path(folder, save.name.removeprefix("abandoned_"))
            name.unlink(missing_ok=True)
            os.link(save, name)
            messages += [problem.message for problem in settle(engine).problems if problem.code == "suspect"]
        engine.close()
        is_kept = min(steps_in(Path(folder))) <= (truth["last_healthy_step"] or 0)
    return bool(messages), is_kept, messages[0] if messages else ""


def main(folder: str, *seeds: str) -> None:
    sys.path.insert(0, str(TESTS))
    runs, hits = Counter[str](), Counter[str]()
    for seed in seeds:
        if not (out := Path(folder, seed)).exists():
            command = [sys.executable, str(TESTS / "runs/diverging.py"), str(out)]
            subprocess.run(command, env=os.environ | {"RUNS_SEED": seed}, check=True, capture_output=True)
        for source in sorted(path.parent for path in out.glob("*/truth.json")):
            truth = json.loads((source / "truth.json").read_text())
            is_suspected, is_kept, message = outcome(source)
            is_hit = is_suspected and (truth["healthy"] or is_kept)
            group = "healthy" if truth["healthy"] else "faulty"
            runs.update([group, f"{group}: {truth['kind']}"])
            hits.update([group, f"{group}: {truth['kind']}"] * is_hit)
            if is_hit == truth["healthy"]:
                print(f"seed {seed}, {source.name}: {message or 'no suspicion'}", file=sys.stderr)
    print("| Runs | Suspected, and if faulty with a healthy save kept |\n|---|---|")
    for name in sorted(runs):
        print(f"| {name} | {hits[name]} of {runs[name]} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
