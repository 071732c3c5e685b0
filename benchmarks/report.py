"""The results as Markdown tables and as a chart."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.cases import CASES, COMPARISONS
from benchmarks.results import Result, Results

ACROSS_SITTINGS = " †"
CHARTED = ("words", "logs", "sales-csv", "sort")


def markdown(results: Results) -> str:
    lines = [f"Medians at scale {results.scale:g}, on {results.machine}.", "", *_times(results)]
    if ratios := list(_ratios(results)):
        lines += [
            "",
            *_header("Workload", "Case", "Seconds", "Against", "Seconds", "Ratio"),
            *ratios,
        ]
    if any(ACROSS_SITTINGS in line for line in lines):
        lines += ["", "† The two times come from different invocations, so the ratio is rough."]
    return "\n".join(lines) + "\n"


def draw_chart(results: Results, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    panels = {
        name: _comparable(name, systems)
        for name, systems in results.workloads.items()
        if name in CHARTED
    }
    panels = {name: systems for name, systems in panels.items() if len(systems) > 1}
    if not panels:
        path.unlink(missing_ok=True)
        return
    heights = [len(systems) + 1 for systems in panels.values()]
    figure = Figure(figsize=(7, 0.6 + 0.3 * sum(heights)), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for (axes,), (workload, systems) in zip(grid, panels.items(), strict=True):
        names = _fastest_first(systems)[::-1]
        colours = ["#1f6feb" if name.startswith("sshmr") else "#afb8c1" for name in names]
        bars = axes.barh(names, [systems[name].median.seconds for name in names], color=colours)
        axes.bar_label(bars, fmt="%.3g s", padding=3)
        axes.set_title(workload, loc="left", fontweight="bold")
        axes.set_xticks([])
        axes.margins(x=0.12)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("Whole-process time, start-up included; shorter is better", fontsize="medium")
    # Equal results give an equal file.
    with matplotlib.rc_context({"svg.hashsalt": "sshmr", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def _times(results: Results) -> Iterator[str]:
    yield from _header(
        "Workload", "System", "Runs", "Time (s)", "CPU (s)", "Peak (MiB)", "Time / sshmr's best"
    )
    for workload, systems in results.workloads.items():
        names = _fastest_first(comparable := _comparable(workload, systems))
        best = next((systems[name] for name in names if name.startswith("sshmr")), None)
        for name in [*names, *(name for name in systems if name not in comparable)]:
            result = systems[name]
            usage = result.median
            figures = f"{usage.seconds:.2f}", f"{usage.cpu_seconds:.2f}", f"{usage.peak_mib:,.0f}"
            ratio = _ratio(result, best) if best and name in comparable else ""
            yield _row(workload, name, str(len(result.runs)), *figures, ratio)


def _ratios(results: Results) -> Iterator[str]:
    for workload, system, *peers in COMPARISONS:
        systems = results.workloads.get(workload, {})
        if system in systems and (known := {p: systems[p] for p in peers if p in systems}):
            ours, peer = systems[system], _fastest_first(known)[0]
            times = [f"{result.median.seconds:.3g}" for result in (ours, known[peer])]
            yield _row(workload, system, times[0], peer, times[1], _ratio(ours, known[peer]))


def _comparable(workload: str, systems: dict[str, Result]) -> dict[str, Result]:
    variants = {case.system for case in CASES if case.workload == workload and case.is_variant}
    return {name: result for name, result in systems.items() if name not in variants}


def _fastest_first(systems: dict[str, Result]) -> list[str]:
    return sorted(systems, key=lambda name: systems[name].median.seconds)


def _ratio(result: Result, base: Result) -> str:
    mark = "" if result.sitting == base.sitting else ACROSS_SITTINGS
    return f"{result.median.seconds / base.median.seconds:.2f}{mark}"


def _header(*titles: str) -> list[str]:
    return [_row(*titles), _row(*["---"] * len(titles))]


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
