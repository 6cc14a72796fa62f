"""python mlflow_hook.py CHECKPOINT RUN STEP METRIC

Gives a save its score from the MLflow server at MLFLOW_TRACKING_URI. The MLflow run must be named like the
run's folder. If the score has not been logged yet, this fails, and ckptd tries it again.
"""

import subprocess
import sys
from pathlib import Path

import mlflow

checkpoint, run, step, metric = sys.argv[1:]
runs = mlflow.search_runs(search_all_experiments=True, order_by=["start_time DESC"], output_format="list")
launches = [found.info.run_id for found in runs if found.info.run_name == Path(run).name]
rows = [row for launch in launches for row in mlflow.MlflowClient().get_metric_history(launch, metric)]
if not (own := [row for row in rows if row.step == int(step)]):
    sys.exit(f"no {metric} has been logged for step {step} so far")
latest = max(own, key=lambda row: row.timestamp)
subprocess.run(["ckptd", "score", checkpoint, f"{metric}={latest.value}"], check=True)
