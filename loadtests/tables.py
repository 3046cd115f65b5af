"""The peak memory of `maskwell predict` on tables of two lengths, in each format."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow
import pyarrow.csv
import pyarrow.parquet

from .common import describe_machine, print_table

_WORDS = ["the", "parcel", "was", "late", "and", "my", "card", "never", "came", "good", "film"]


def write_inputs(folder: Path, count: int) -> None:
    chance = random.Random(0)
    texts = [" ".join(chance.choices(_WORDS, k=4)) for _ in range(count)]
    table = pyarrow.table({"id": [f"{at:07}" for at in range(count)], "text": texts})
    pyarrow.csv.write_csv(table, folder / "in.csv")
    pyarrow.parquet.write_table(table, folder / "in.parquet")  # in one row group, as pandas would


def peak_mb(arguments: list[str]) -> float:
    command = [sys.executable, "-m", "maskwell.cli", "predict", *arguments]
    process, peak = psutil.Popen(command, stderr=subprocess.DEVNULL), 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, process.memory_info().rss)
        time.sleep(0.02)
    if process.returncode:
        raise SystemExit(f"this failed: {' '.join(command)}")
    return peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="A model that reads one text; a tiny one is quickest.")
    parser.add_argument("--repository", default="model_repository")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--formats", nargs="+", default=["csv", "parquet", "xlsx"])
    arguments = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for count in arguments.rows:
            write_inputs(Path(folder), count)
            for kind in arguments.formats:
                source = "parquet" if kind == "parquet" else "csv"  # a workbook is read whole
                files = [f"--input={folder}/in.{source}", f"--output={folder}/out.{kind}"]
                peak = peak_mb([arguments.name, f"--repository={arguments.repository}", *files])
                rows.append([f"{source} to {kind}", f"{count:,}", f"{peak:.0f}"])
    print(describe_machine())
    print_table(["Formats", "Rows", "Peak MB"], rows)


if __name__ == "__main__":
    main()
