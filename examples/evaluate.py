"""A hook that scores a checkpoint: python evaluate.py CHECKPOINT"""

import subprocess
import sys

from safetensors.numpy import load_file

import ckptd

with ckptd.resume_point(sys.argv[1], weights=True, quick=True) as checkpoint:
    weights = load_file(checkpoint.weights)
# A real evaluation goes here.
largest = max(float(abs(weight).max()) for weight in weights.values())
subprocess.run([sys.executable, "-m", "ckptd", "score", checkpoint, f"largest_weight={largest}"], check=True)
