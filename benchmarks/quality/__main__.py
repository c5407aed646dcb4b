"""Measures GradientGuard with Rollback, and LRFinder, beside their peers. Prints Markdown tables.

Runs that use no epochend callback are cached in runs/quality, or in $QUALITY_CACHE. Delete the cache after
changing a task or a peer.
"""

import argparse
import logging
import warnings

import finders
import guards
import held_out
import torch
import tuning
from baselines import GOOD_SCORE

STUDIES = {"guards": (guards, -guards.MAX_SCORE_DROP), "finders": (finders, GOOD_SCORE)}
"""Each study's module, and the lowest result that counts as a success."""
TASK_SETS = {"held-out": held_out.TASKS, "long": [held_out.LONG_TASK], "tuning": tuning.TASKS}


def format_cell(results, minimum):
    """The share of successes, or the result itself if there is only one."""
    if len(results) == 1:
        return f"{results[0]:.1f}"
    success_count = sum(result >= minimum for result in results)
    return f"{success_count / len(results):.0%} ({success_count}/{len(results)})"


def print_table(study_name, set_name, options):
    study, minimum = STUDIES[study_name]
    print(f"\n| {study_name}, {set_name} | {' | '.join(study.CONDITIONS)} |")
    print("|---" + "|--:" * len(study.CONDITIONS) + "|")
    failures = []
    for methods, seed_count in ((study.OUR_METHODS, options.seeds), (study.PEER_METHODS, options.peer_seeds)):
        seeds = range(min(seed_count, 1) if set_name == "long" else seed_count)
        runs = [(task, seed) for task in TASK_SETS[set_name] for seed in seeds]
        for name, measure in methods.items() if runs else ():
            cells = []
            for condition in study.CONDITIONS:
                results = [measure(task, seed, condition) for task, seed in runs]
                cells.append(format_cell(results, minimum))
                failures += [
                    f"{name}, {condition}: {task.name}, seed {seed}: {result:.1f}"
                    for (task, seed), result in zip(runs, results, strict=True)
                    if result < minimum and name in study.OUR_METHODS
                ]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
    if options.verbose:
        print("", *failures, sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=STUDIES, help="default: both")
    parser.add_argument("--set", choices=TASK_SETS, help="default: held-out and long, which has one seed")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer-seeds", type=int, default=2)
    parser.add_argument("--verbose", action="store_true", help="also list the runs of epochend that fail")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    for study_name in [options.only] if options.only else STUDIES:
        for set_name in [options.set] if options.set else ("held-out", "long"):
            print_table(study_name, set_name, options)


if __name__ == "__main__":
    main()
