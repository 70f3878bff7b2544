"""Seconds to read, check and hash a million rows in each format.

python benchmarks/data_loading.py [--rows N] [FORMAT ...]
"""

import argparse
import csv
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from rl_engine.llm.data.dataset import load_prompts

FORMATS = ("jsonl", "json", "csv", "tsv", "parquet", "dataset", "list")


def make_rows(count: int, chat: bool) -> list[dict[str, Any]]:
    rows = []
    for i in range(count):
        text = f"A shop sells {i} pens on Monday and {i % 97} on Tuesday. How many is that in all?"
        prompt = [{"role": "user", "content": text}] if chat else text
        rows.append({"prompt": prompt, "answer": str(i + i % 97)})
    return rows


def stored(rows: list[dict[str, Any]], kind: str, folder: str) -> Any:
    path = Path(folder, f"rows.{kind}")
    if kind == "list":
        return rows
    if kind == "dataset":
        return datasets.Dataset(pa.Table.from_pylist(rows))
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif kind == "json":
        path.write_text(json.dumps(rows))
    elif kind == "jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    else:
        with path.open("w", newline="") as file:
            writer = csv.writer(file, delimiter="," if kind == "csv" else "\t")
            writer.writerow(rows[0])
            for prompt, answer in map(dict.values, rows):
                writer.writerow([prompt if isinstance(prompt, str) else json.dumps(prompt), answer])
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=FORMATS, help=", ".join(FORMATS))
    parser.add_argument("--rows", type=int, default=1_000_000)
    arguments = parser.parse_args()
    if unknown := set(arguments.formats) - set(FORMATS):
        parser.error(f"unknown formats: {', '.join(unknown)}")
    for kind in arguments.formats:
        for chat in (False, True):
            with tempfile.TemporaryDirectory() as folder:
                data = stored(make_rows(arguments.rows, chat), kind, folder)
                began = time.perf_counter()
                loaded = load_prompts(data)
                seconds = time.perf_counter() - began
            print(f"{kind:8} {'chat' if chat else 'text'}  {len(loaded):,} rows  {seconds:.1f} s")
            del data, loaded


if __name__ == "__main__":
    main()
