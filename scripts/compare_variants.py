"""The table in docs/moe.md: a run of equal budget for each variant, on one thread.

    python scripts/compare_variants.py TOKENS_FOLDER OUT [--jobs N] [--only NAME ...]

The folder is from `moelm prepare --vocab-size 1024`. Finished runs in OUT are not repeated.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SHAPE = "model.d_model=48 model.n_heads=2 model.n_kv_heads=1 model.n_layers=2 moe.d_expert=72"
COMMON = f"{SHAPE} train.seq_len=64 train.batch_size=64 train.tokens=4_000_000"
# In each, a token goes through 144 units of experts, and in all but the dense one a layer has 576.
VARIANTS = {
    "top-2 (default)": "",
    "top-2, seed 1": "train.seed=1",
    "top-2, seed 2": "train.seed=2",
    "dense": "moe.n_experts=1 moe.d_expert=144",
    "top-1": "moe.top_k=1 moe.n_experts=4 moe.d_expert=144",
    "hash": "moe.router=hash moe.capacity_factor=none",
    "shared expert": "moe.d_shared=48 moe.d_expert=48 moe.n_experts=11",
    "bias balancing": "moe.balance=bias",
    "capacity 1.0": "moe.capacity_factor=1.0",
    "dropless": "moe.capacity_factor=none",
    "backup expert": "moe.capacity_factor=1.0 moe.overflow=backup",
    **{f"aux_loss_weight {weight}": f"moe.aux_loss_weight={weight}" for weight in (0, 0.001, 0.01, 0.1)},
}


def row(name: str, data: str, out: Path) -> str:
    command = [sys.executable, "-m", "moelm", "train", "nano", "--data", data, "--out", str(out / name), "--resume"]
    command += ["--device=cpu", "--json", *COMMON.split(), *VARIANTS[name].split()]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    last = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    imbalance = max(max(load) * len(load) for load in last["load"])
    figures = (
        f"{last['val_loss']:.3f} | {imbalance:.2f} | {last['dropped_share']:.1%} | {last['tokens_per_second']:,.0f}"
    )
    return f"| {name} | {VARIANTS[name] and f'`{VARIANTS[name]}`'} | {figures} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("out", type=Path)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    args = parser.parse_args()
    print("| run | settings | held-out loss | imbalance | dropped | tokens/s |\n|---|---|--:|--:|--:|--:|")
    with ThreadPoolExecutor(args.jobs) as pool:
        for line in pool.map(lambda name: row(name, args.data, args.out), args.only):
            print(line, flush=True)
