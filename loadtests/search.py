"""Tunes search models on a folder in BEIR's layout, and scores them on its test queries as served.

    python -m loadtests.search data/obliqa runs/search embedding documents reranking shrink peer

Each run is a process on one thread, and its time is that process's CPU time, from start to exit. A
finished run is kept. The folder can also be made from SQuAD's paragraphs, with `--squad FILE`.
"""

import argparse
import json
import resource
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from maskwell.data.readers.options import ReadOptions
from maskwell.tasks.search.reading import TRAIN, read_collection
from maskwell.tasks.search.searchers import Embedder, Reranker

from .common import describe_machine, log, print_table
from .runs import maskwell


def commands(data: Path, runs: Path, speedup: float) -> dict[str, Callable[[Path], object]]:
    def finetune(task: str, *more: object) -> Callable[[Path], object]:
        return lambda output: maskwell("finetune", f"--task={task}", *more, f"--output={output}")

    def one_epoch(output: Path) -> None:
        """Do the work of a peer's recipe, which has no crops and no hard negatives."""
        (recipe := output.with_suffix(".yaml")).write_text("crops: 0")
        given = f"--train={data}", f"--recipe={recipe}", "--epochs=1", "--negatives=0"
        finetune(Embedder.name, *given)(output)

    def shrink(output: Path) -> None:
        given = f"--texts={data}", f"--speedup={speedup}", f"--output={output}"
        log(maskwell("shrink", runs / "reranking", *given))

    def peer(output: Path, *more: str) -> None:
        arguments = [sys.executable, "-m", "loadtests.search_peer", data, output, *more]
        subprocess.run(arguments, check=True)

    return {
        "embedding": finetune(Embedder.name, f"--train={data}"),
        "documents": finetune(Embedder.name, f"--corpus={data}"),
        "reranking": finetune(Reranker.name, f"--train={data}"),
        "shrink": shrink,
        "one-epoch": one_epoch,
        "peer": peer,
        "peer-mined": lambda output: peer(output, "--mined"),
    }


def cpu_minutes(train: Callable[[Path], object], output: Path) -> float:
    def spent() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) / 60

    if not (kept := output.with_suffix(".minutes")).exists():
        before = spent()
        train(output)
        kept.write_text(str(spent() - before))
    return float(kept.read_text())


def from_squad(path: Path, folder: Path, count: int = 1000) -> None:
    """Write SQuAD's paragraphs, with questions on some to train on, and on the others to test."""
    collection = read_collection(path, None, ReadOptions(), log, TRAIN)
    (folder / "qrels").mkdir(parents=True, exist_ok=True)
    queries = []
    for half, name in enumerate(("train", "test")):
        part = collection.asking(x for x in collection.queries if x.relevant[0] % 2 == half)
        lines = ["query-id\tcorpus-id\tscore"]
        for query in part.sample(count).queries:
            lines += [f"{len(queries)}\t{at}\t1" for at in query.relevant]
            queries.append(query.text)
        (folder / f"qrels/{name}.tsv").write_text("\n".join(lines))
    for name, texts in (("corpus", collection.corpus.passages), ("queries", queries)):
        rows = (json.dumps({"_id": at, "text": text}) for at, text in enumerate(texts))
        (folder / f"{name}.jsonl").write_text("\n".join(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with qrels/train.tsv and qrels/test.tsv")
    parser.add_argument("runs", type=Path, help="a folder for the checkpoints and their exports")
    parser.add_argument("names", nargs="+", choices=commands(Path(), Path(), 0))
    parser.add_argument("--squad", type=Path, help="make the folder from this file first")
    parser.add_argument("--speedup", type=float, default=3.3, help="of the shrunk reranker")
    parser.add_argument("--reranker", help="an earlier run, to put after each embedder")
    parser.add_argument("--no-scores", action="store_true", help="only train")
    given = parser.parse_args()
    if given.squad:
        from_squad(given.squad, given.data)
    given.runs.mkdir(parents=True, exist_ok=True)
    known, models = commands(given.data, given.runs, given.speedup), given.runs / "models"

    rows = []
    for name in given.names:
        minutes = cpu_minutes(known[name], output := given.runs / name)
        log(f"{name} took {minutes:.2f} CPU minutes")
        if given.no_scores:
            continue
        if not (models / name).exists():
            log(maskwell("export", output, f"--name={name}", f"--repository={models}"))
        second = [f"--reranker={given.reranker}"] if given.reranker else []
        scored = maskwell(
            "evaluate", name, f"--data={given.data}", f"--repository={models}", "--json", *second
        )
        for system in json.loads(scored)["systems"]:
            scores = [f"{system['scores']['ndcg@10']:.2f}", f"{system['milliseconds']:.1f}"]
            gain = f"{system['gain']:+.2f} +/- {system['gain_margin']:.2f}"
            rows.append([name, f"{minutes:.2f}", system["name"], gain, *scores])
            log(" ".join(rows[-1]))
    print(describe_machine())
    print_table(["Run", "CPU minutes", "Search", "Gain", "nDCG@10", "ms a query"], rows)


if __name__ == "__main__":
    main()
