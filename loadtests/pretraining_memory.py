"""The peak memory of `maskwell pretrain` on a corpus, and on that corpus many times over."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .common import describe_machine, print_table


def peak_mb(files: list[Path], copies: int, steps: int) -> float:
    """Of one command, which trains the tokenizer, tokenises and trains."""
    with tempfile.TemporaryDirectory() as folder:
        corpus = Path(folder, "corpus")
        corpus.mkdir()
        for index, file in enumerate(files * copies):
            shutil.copyfile(file, corpus / f"{index}-{file.name}")
        options = ["--method=bert", "--size=tiny", f"--steps={steps}", f"--corpus={corpus}"]
        command = [sys.executable, "-m", "maskwell.cli", "pretrain", *options]
        process = subprocess.Popen([*command, f"--output={folder}/out"], stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("pretrain failed")
    return usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--copies", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--steps", type=int, default=50)
    arguments = parser.parse_args()
    size = sum(file.stat().st_size for file in arguments.files) / 1e6
    peaks = {each: peak_mb(arguments.files, each, arguments.steps) for each in arguments.copies}
    first = peaks[arguments.copies[0]]
    print(describe_machine())
    print_table(
        ["Corpus, MB", "Peak MB", "Over the first"],
        ([f"{size * each:.0f}", f"{mb:.0f}", f"{mb / first:.2f}x"] for each, mb in peaks.items()),
    )


if __name__ == "__main__":
    main()
