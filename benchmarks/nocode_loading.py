"""Time and peak memory of reading a large table, through `localsgd client` and `predict`.

    python benchmarks/nocode_loading.py [--rows 250000 1000000 2000000]

The table has an identifier, ten columns of numbers with gaps, four of categories and a target.
`--dry-run` reads, checks and summarises all of it; `predict` also encodes it and writes CSV.
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from processes import LOCALSGD, Processes, free_ports
from tables import duration, print_header, print_row

FORMATS = {"CSV": "t.csv", "CSV, decimal commas and ?": "eu.csv", "Parquet": "t.parquet"}


def write_tables(folder: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    columns = {"id": pa.array(np.arange(rows))}
    for index in range(10):
        numbers = random.normal(50, 10, rows).round(index % 5)
        columns[f"number_{index}"] = pa.array(numbers, mask=random.random(rows) < 0.02)
    for name, count in {"a": 3, "b": 8, "c": 20, "d": 50, "y": 2}.items():
        values = pa.array([f"{name} value {index}" for index in range(count)])
        columns[name] = values.take(random.integers(0, count, rows))
    pyarrow.csv.write_csv(pa.table(columns), folder / "t.csv")
    pyarrow.parquet.write_table(pa.table(columns), folder / "t.parquet")
    texts = {
        name: pc.replace_substring(cells.cast(pa.string()), ".", ",").fill_null("?")
        for name, cells in columns.items()
    }
    options = pyarrow.csv.WriteOptions(delimiter=";", quoting_style="none")
    pyarrow.csv.write_csv(pa.table(texts), folder / "eu.csv", options)


def measure(processes: Processes, *arguments: object) -> tuple[str, str]:
    started = time.perf_counter()
    processes.peak_mb.clear()
    processes.start("command", LOCALSGD, *arguments)
    processes.wait_until(lambda: processes.children["command"].poll() == 0, poll=0.05)
    return duration(time.perf_counter() - started), f"{processes.peak_mb['command']:,.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[250_000, 1_000_000, 2_000_000])
    sizes = parser.parse_args().rows
    with Processes() as processes:
        write_tables(processes.folder, 1000)
        address, http = (f"127.0.0.1:{port}" for port in free_ports(2))
        processes.start(
            "server", LOCALSGD, "server", "--dir", "run", "--insecure", "--listen", address,
            "--http", http, "--clients", 1, "--rounds", 1, "--target", "y",
        )  # fmt: skip
        processes.run("a", LOCALSGD, "client", address, "--name=a", "--insecure", "--data=t.csv")
        processes.wait_for_exit("server")
        print_header("Rows", "Command", "File", "Size", "Time", "Peak memory")
        for rows in sizes:
            write_tables(processes.folder, rows)
            size = {
                f: f"{(processes.folder / f).stat().st_size / 1e6:.0f} MB" for f in FORMATS.values()
            }
            for title, file in FORMATS.items():
                result = measure(processes, "client", "--dry-run", "--target=y", "--data", file)
                print_row(f"{rows:,}", "`client --dry-run`", title, size[file], *result)
            result = measure(processes, "predict", "run", "t.csv", "--out", os.devnull)
            print_row(f"{rows:,}", "`predict`", "CSV", size["t.csv"], *result)


if __name__ == "__main__":
    main()
