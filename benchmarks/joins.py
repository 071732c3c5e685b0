"""TPC-DS and TPC-H through sshmr, beside one DuckDB and Spark SQL. Every answer is checked."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import click
import duckdb

import sshmr
from benchmarks import data
from tests.sql.chain import assert_same_rows
from tests.support.sshd import LoopbackCluster

GENERATOR = "1.5.5"  # the DuckDB for which PyPI has the generators
CORES = len(os.sched_getaffinity(0))
SYSTEMS = ("duckdb", "local", "hosts", "spark")


def prepare(suite: str, scale: str, cache: Path) -> Path:
    folder, venv = cache / f"{suite}-{scale}", cache / "tpc-venv"
    if not (folder / "queries.json").exists():
        folder.mkdir(parents=True)
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        wanted = f"duckdb=={GENERATOR}", f"duckdb-extension-{suite}=={GENERATOR}"
        subprocess.run([venv / "bin/pip", "install", "--quiet", *wanted], check=True)
        script = Path(__file__).with_name("tpc_data.py")
        subprocess.run([venv / "bin/python", script, suite, scale, folder], check=True)
    return folder


def over_files(query: str, tables: list[str], base: str = ".") -> str:
    """The query with a CTE for each table that it names."""
    used = [table for table in tables if re.search(rf"\b{table}\b", query)]
    views = ", ".join(f"{table} AS (FROM '{base}/{table}/*.parquet')" for table in used)
    query = query.strip().rstrip(";")
    if found := re.match(r"WITH\s", query, re.IGNORECASE):
        return f"WITH {views}, {query[found.end() :]}"
    return f"WITH {views} {query}"


def start_hosts(stack: ExitStack, folder: Path) -> LoopbackCluster:
    """Three hosts of one slot, each with a third of every table."""
    root = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder.parent)))
    cluster = stack.enter_context(LoopbackCluster(root, 3))
    for file in folder.glob("*/*.parquet"):
        (table := cluster.servers[int(file.stem)].data_dir / file.parent.name).mkdir()
        (table / file.name).hardlink_to(file)
    return cluster


def _spark(stack: ExitStack, folder: Path, tables: list[str]):
    from pyspark.sql import SparkSession

    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    settings = {
        "spark.driver.memory": "6g",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.ansi.doubleQuotedIdentifiers": "true",
        "spark.sql.shuffle.partitions": 3 * CORES,  # the default of 200 is for a cluster
    }
    builder = SparkSession.builder.master(f"local[{CORES}]").config(map=settings)
    spark = stack.enter_context(builder.getOrCreate())
    spark.sparkContext.setLogLevel("OFF")
    for table in tables:
        spark.read.parquet(str(folder / table)).createTempView(table)
    spark.table(tables[0]).groupBy().count().collect()
    return spark


def moved(manifest) -> int:
    """Bytes through shuffles, and those that planning fetched and sent to the hosts."""
    shuffled = sum(shuffle["sent"]["bytes"] for shuffle in manifest["shuffles"])
    return shuffled + manifest.get("broadcast_bytes", 0)


@click.command(context_settings={"show_default": True})
@click.argument("numbers", nargs=-1)
@click.option("--suite", type=click.Choice(["tpcds", "tpch"]), default="tpcds")
@click.option("--scale", default="1")
@click.option("--system", "systems", type=click.Choice(SYSTEMS), multiple=True, default=SYSTEMS)
@data.folder_option
def main(numbers, suite, scale, systems, cache):
    """Runs the queries with these NUMBERS, or all, and prints their seconds and megabytes moved."""
    folder = prepare(suite, scale, cache)
    queries = json.loads((folder / "queries.json").read_text())
    tables = sorted(path.name for path in folder.iterdir() if path.is_dir())
    totals, wrong = Counter(), []
    with ExitStack() as stack:
        os.environ["XDG_STATE_HOME"] = stack.enter_context(tempfile.TemporaryDirectory())
        database = duckdb.connect(config={"threads": CORES})
        for table in tables:
            database.execute(f"CREATE VIEW {table} AS FROM '{folder}/{table}/*.parquet'")
        runners = {"duckdb": lambda query: database.execute(query).fetchall()}
        if "local" in systems:
            local = stack.enter_context(sshmr.connect())
            runners["local"] = lambda query: local.sql(over_files(query, tables, str(folder)))
        if "hosts" in systems:
            inventory = start_hosts(stack, folder).inventory(slots=1)
            client = stack.enter_context(sshmr.connect(cluster=inventory))
            runners["hosts"] = lambda query: client.sql(over_files(query, tables))
            client.sql("SELECT 1", incremental=True)  # which sends DuckDB
        if "spark" in systems:
            spark = _spark(stack, folder, tables)
            runners["spark"] = lambda query: spark.sql(query.strip().rstrip(";")).collect()
        for run in runners.values():
            run(f"SELECT count(*) FROM {tables[0]}")
        click.echo("query" + "".join(f"{name:>9}" for name in runners) + "       MB")
        for number in numbers or queries:
            cells, results = {}, {}
            for name, run in runners.items():
                began = time.perf_counter()
                results[name] = run(queries[number])
                cells[name] = time.perf_counter() - began
            for name in results.keys() & {"local", "hosts"}:
                try:
                    assert_same_rows(results[name].rows, results["duckdb"], ordered=False)
                except AssertionError:
                    wrong.append(f"{number} {name}")
            cells["MB"] = moved(results["hosts"].manifest) / 1e6 if "hosts" in results else 0
            totals.update(cells)
            click.echo(f"{number:>5}" + "".join(f"{value:9.2f}" for value in cells.values()))
    click.echo("  all" + "".join(f"{value:9.2f}" for value in totals.values()))
    if wrong:
        raise click.ClickException(f"these differ from DuckDB's answer: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
