"""python -m benchmarks [NAME...]   It needs 25 GB in the temporary folder and 12 GB of memory."""

import sys
import tempfile
from pathlib import Path

from benchmarks import after_training, growth, mirror, nodes, reading, report, scores, surroundings, watching
from benchmarks.measure import machine

BENCHMARKS = {
    "verify": reading.verify,
    "export": reading.export,
    "dcp": reading.dcp,
    "memory": reading.memory,
    "after-training": after_training.after_training,
    "surroundings": surroundings.surroundings,
    "scores": scores.scores,
    "logging": scores.logging,
    "mirror": mirror.mirror,
    "twins": mirror.twins,
    "nodes": nodes.nodes,
    "report": report.report,
    "growth": growth.growth,
    "start-up": watching.start_up,
    "first-pass": watching.first_pass,
    "latency": watching.latency,
    "scale": watching.scale,
    "many-runs": watching.many_runs,
    "training": watching.training,
}

if unknown := set(sys.argv[1:]) - BENCHMARKS.keys():
    sys.exit(f"no benchmark called {min(unknown)}; there are: {', '.join(BENCHMARKS)}")
print(machine())
for name in sys.argv[1:] or BENCHMARKS:
    with tempfile.TemporaryDirectory(prefix="ckptd-benchmark-") as scratch:
        rows = BENCHMARKS[name](Path(scratch))
        heading = next(rows)
        print(f"\n## {name}\n\n| {' | '.join(heading)} |\n|{'---|' * len(heading)}", flush=True)
        for row in rows:
            print(f"| {' | '.join(map(str, row))} |", flush=True)
