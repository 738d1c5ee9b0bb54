"""The accuracy figures that `pathgcn reproduce` does not give. Finished runs are kept in DIRECTORY.

    python benchmarks/accuracy.py DATA DIRECTORY CASE... [--seeds 3] [--threads N]

A CASE is a pattern, such as 'cora*'. DATA holds the data sets in the directories named below.
"""

import argparse
import fnmatch
import statistics
from pathlib import Path

from measure import load_or_measure

STORES = {
    "cora": "planetoid/Cora",
    "ppi": "ppi",
    "github": "tables/github",
    "minesweeper": "heterophilous/minesweeper.npz",
    "squirrel": "heterophilous/squirrel_filtered.npz",
    "photo": "tables/amazon_photo",
    "wordnet": "tables/wordnet --no-edge-features",
    "molbace": "ogb/ogbg_molbace",
    # 16 shards each, so that 2 of them are an eighth of the graph.
    "github-16": "tables/github --shard-nodes 2357 --walk-sets 4",
    "physics-16": "npz/coauthor_phy.npz --shard-nodes 2156 --walk-sets 4",
    "arxiv-16": "graphsaint/ogbn-arxiv --shard-nodes 10584 --partitioner metis",
    "arxiv-16-out-of-core": "graphsaint/ogbn-arxiv --shard-nodes 10584 --partitioner out-of-core",
}
ARXIV_FLAGS = "--layers 2 --channels 64 --dropout 0.1 --input-dropout 0 --weight-decay 0 --walks 16 --eval-every 20"
CASES = {
    "cora-default": ("cora", ""),
    "cora-bare": ("cora", "--block bare --layers 32"),
    "minesweeper-default": ("minesweeper", "--split public-{seed}"),
    "squirrel-default": ("squirrel", "--split public-{seed}"),
    "photo-default": ("photo", ""),
    "wordnet-default": ("wordnet", ""),
    "ppi-default": ("ppi", ""),
    "ppi-preset": ("ppi", "--preset ppi --workers 2"),
    "github-default": ("github", ""),
    "molbace-default": ("molbace", ""),
    "github-whole": ("github-16", ""),
    "github-eighths": ("github-16", "--batch-shards 2 --eval-every 1 --patience 10"),
    "github-eighths-fresh": ("github-16", "--batch-shards 2 --eval-every 1 --patience 10 --paths fresh"),
    "physics-whole": ("physics-16", ""),
    "physics-eighths": ("physics-16", "--batch-shards 2 --eval-every 1 --patience 10"),
    "arxiv-whole": ("arxiv-16", f"{ARXIV_FLAGS} --lr 0.03 --epochs 600"),
    "arxiv-one-rank": ("arxiv-16", f"{ARXIV_FLAGS} --lr 0.03 --epochs 100 --workers 1"),
    "arxiv-two-ranks": ("arxiv-16", f"{ARXIV_FLAGS} --lr 0.03 --epochs 100 --workers 2"),
    "arxiv-eighths": ("arxiv-16", f"{ARXIV_FLAGS} --lr 0.01 --epochs 240 --batch-shards 2"),
    "arxiv-eighths-out-of-core": ("arxiv-16-out-of-core", f"{ARXIV_FLAGS} --lr 0.01 --epochs 240 --batch-shards 2"),
}


def format_mean_and_std(values):
    return f"{100 * statistics.fmean(values):.2f} ± {100 * statistics.pstdev(values):.2f}"


def run_case(case, args):
    store_name, options = CASES[case]
    source, *store_flags = STORES[store_name].split()
    store = args.directory / f"store-{store_name}"
    argv = ["preprocess", args.data / source, "--out", store, "--stratify", *store_flags]
    preprocessing = load_or_measure(store.with_suffix(".json"), *argv)
    train_flags = options.split()
    if args.threads:
        train_flags += ["--threads", str(args.threads)]
    results = []
    for seed in range(args.seeds):
        run = args.directory / f"{case}-{seed}"
        argv = ["train", store, "--out", run, "--seed", seed, *(flag.format(seed=seed) for flag in train_flags)]
        results.append(load_or_measure(run.with_suffix(".json"), *argv))
    valid, test = (format_mean_and_std([result[role] for result in results]) for role in ("valid", "test"))
    print(
        f"{case}: {results[0]['paths']} paths, {results[0]['metric']} valid {valid}, test {test}, "
        f"best epochs {[result['best_epoch'] for result in results]}, "
        f"{statistics.fmean(result['wall'] for result in results):.0f} s a run; "
        f"preprocess {preprocessing['wall']:.0f} s, {preprocessing['arcs_leaving_shard']:.1%} of arcs cut",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    for pattern in args.cases:
        for case in fnmatch.filter(CASES, pattern):
            run_case(case, args)


if __name__ == "__main__":
    main()
