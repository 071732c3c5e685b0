from datetime import datetime, timezone
from fnmatch import fnmatch
from pathlib import Path

import click

from benchmarks import data, report
from benchmarks.answers import WrongAnswer
from benchmarks.cases import CASES, Case
from benchmarks.measure import CommandFailed
from benchmarks.results import Results, describe_machine
from tests.support.compose import engine_answers


@click.command(context_settings={"show_default": True})
@click.option(
    "--only",
    multiple=True,
    metavar="PATTERN",
    help="A workload, a system or WORKLOAD/SYSTEM, with wildcards. Repeatable.",
)
@click.option(
    "--runs",
    type=click.IntRange(0),
    default=3,
    help="Runs of each case. 0 only makes the data and the report.",
)
@click.option("--scale", type=click.FloatRange(0, min_open=True), default=1.0, help="Input size.")
@data.folder_option
@click.option(
    "--results",
    "results_file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The JSON file to merge into; the table and chart go beside it. Default: with the data.",
)
def main(
    only: tuple[str, ...], runs: int, scale: float, cache: Path, results_file: Path | None
) -> None:
    """Runs sshmr beside its peers, checks every answer, and prints the medians."""
    cases = _select(only)
    if any(case.needs_docker for case in cases) and not engine_answers():
        click.echo("No Docker engine answers, so the container cases are left out.", err=True)
        cases = [case for case in cases if not case.needs_docker]
    results_file = results_file or cache / f"results-{scale:g}x.json"
    results = _open_results(results_file, scale, adding=runs > 0)
    workloads = dict.fromkeys(case.data or case.workload for case in cases)
    datasets = {name: data.prepare(name, scale, cache) for name in workloads}

    sitting = datetime.now(timezone.utc).isoformat(timespec="seconds")
    failed = []
    # In rounds, so that a slow spell of the machine falls on all systems alike.
    for case in cases * runs:
        if case.name in failed:
            continue
        click.echo(f"{case.name:40}", nl=False, err=True)
        try:
            usage = case.run(datasets[case.data or case.workload])
        except (CommandFailed, WrongAnswer) as error:
            click.echo(f"failed: {error}", err=True)
            failed.append(case.name)
            results.forget(case.workload, case.system)
        else:
            click.echo(f"{usage.seconds:8.2f} s", err=True)
            results.add(case.workload, case.system, sitting, usage)
        results.save(results_file)

    if results.workloads:
        table = report.markdown(results)
        results_file.with_suffix(".md").write_text(table)
        report.draw_chart(results, results_file.with_suffix(".svg"))
        click.echo(table)
        click.echo(f"The results are in {results_file}", err=True)
    if failed:
        raise click.ClickException(f"these cases failed: {', '.join(failed)}")


def _select(patterns: tuple[str, ...]) -> list[Case]:
    def matches(case: Case, pattern: str) -> bool:
        return any(fnmatch(name, pattern) for name in (case.name, case.workload, case.system))

    for pattern in patterns:
        if not any(matches(case, pattern) for case in CASES):
            names = ", ".join(case.name for case in CASES)
            raise click.UsageError(f"no case matches {pattern!r}. The cases are {names}")
    return [case for case in CASES if any(matches(case, each) for each in patterns or ["*"])]


def _open_results(path: Path, scale: float, *, adding: bool) -> Results:
    machine = describe_machine()
    if not path.exists():
        return Results(scale, machine)
    results = Results.load(path)
    if adding and (results.scale, results.machine) != (scale, machine):
        raise click.UsageError(
            f"{path} holds results at scale {results.scale:g} on {results.machine}. "
            "Remove it, or name another file with --results"
        )
    return results


if __name__ == "__main__":
    main()
