"""Prints our cost beside the peers', as ratios from one run. Name some parts, or none for all.

Each part runs in a process of its own, so that none warms or slows another.
"""

import argparse
import subprocess
import sys
from pathlib import Path

PARTS = {
    "loop": "loop_steps",
    "hosts": "host_steps",
    "trainer": "trainer_steps",
    "callbacks": "callback_steps",
    "names": "schedule_names",
    "preview": "previewing",
    "ranks": "two_ranks",
    "history": "history_cost",
    "operations": "operations_cost",
    "guard": "guard_cost",
    "rollback": "rollback_cost",
    "checkpoint": "checkpoint_cost",
    "ema": "ema_cost",
    "gpu": "gpu_cost",
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="part", help=", ".join(PARTS))
    parts = parser.parse_args().parts or list(PARTS)
    if unknown := set(parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(PARTS)}")
    for part in parts:
        print(f"\n## {part}\n", flush=True)
        subprocess.run([sys.executable, Path(__file__).with_name(f"{PARTS[part]}.py")], check=True)
