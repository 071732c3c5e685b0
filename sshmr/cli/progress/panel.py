"""The live display in a terminal. Importing Rich is slow, so only a job that lasts gets here."""

from collections import Counter
from collections.abc import Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from sshmr.cli.progress.display import Phase, Snapshot, percent, remarks
from sshmr.wording import one_line, printable, size

LABEL_WIDTH = 13
BAR_WIDTHS = range(8, 61)
HOST_LINES = 4
# Each state has a mark of its own, for those who see no colour.
MARKS = {
    "busy": ("●", "#", "green"),
    "slow": ("▲", "s", "yellow"),
    "idle": ("·", ".", "dim"),
    "down": ("?", "?", "bold red"),
    "lost": ("x", "x", "bold red"),
}
REMARK_STYLES = {"slow": "yellow", "down": "red", "lost": "red", "retried": "yellow"}


class Panel:
    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False)
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._live.start()
        self._console.show_cursor()  # or a kill would leave the terminal without one

    def show(self, title: str, snapshot: Snapshot | None, rows: list[Phase], failures: int) -> None:
        width = self._console.width - 3  # room for the terminal's echo of ^C
        lines = [Text(title, "bold")]
        if snapshot:
            lines += job_lines(snapshot, rows, failures, width, self._console.options.ascii_only)
        for line in lines:
            line.truncate(width, overflow="ellipsis")
        self._live.update(Group(*lines), refresh=True)

    def say(self, text: str) -> None:
        self._console.print(Text(printable(text)), soft_wrap=True)

    def close(self) -> None:
        self._live.stop()


def job_lines(
    snapshot: Snapshot, rows: list[Phase], failures: int, width: int, ascii_only: bool
) -> Iterator[Text]:
    yield from _phase_lines(rows, width, ascii_only)
    if len(snapshot.hosts) > 1:
        yield from _host_lines(snapshot, width, ascii_only)
    for label, text in remarks(snapshot, failures):
        yield _labelled(label, Text(one_line(text)), REMARK_STYLES.get(label, ""))


def _labelled(label: str, text: Text, style: str = "") -> Text:
    return Text.assemble((f"  {label}".ljust(LABEL_WIDTH), style), text)


def _phase_lines(rows: list[Phase], width: int, ascii_only: bool) -> Iterator[Text]:
    digits = max(len(str(row.tasks[1])) if row.tasks else 1 for row in rows)
    longest = max(10, *(len(row.left) for row in rows))
    full, empty = "#-" if ascii_only else "━─"
    for phase in rows:
        tasks = "{}/{}".format(*phase.tasks) if phase.tasks else ""
        amount = size(phase.bytes) if phase.share else ""
        figures = f" {percent(phase.share):>4} {tasks:>{2 * digits + 1}}"
        figures += f" {amount:>10} {phase.rate:>12} {phase.left:>{longest}}"
        length = max(BAR_WIDTHS[0], min(BAR_WIDTHS[-1], width - LABEL_WIDTH - len(figures)))
        done, colour = int(length * phase.share), "green" if phase.share >= 1 else "cyan"
        bar = (full * done, colour), (empty * (length - done), "dim")
        yield _labelled(phase.name, Text.assemble(*bar, figures.rstrip()))


def _host_lines(snapshot: Snapshot, width: int, ascii_only: bool) -> list[Text]:
    def mark(state: str) -> tuple[str, str]:
        return str(MARKS[state][ascii_only]), MARKS[state][2]

    counts = Counter(snapshot.hosts.values())
    legend = Text("  ").join(
        Text.assemble(mark(state), f" {counts[state]} {state}") for state in MARKS if counts[state]
    )
    marks, room = list(map(mark, snapshot.hosts.values())), max(1, width - LABEL_WIDTH)
    strips = [Text.assemble(*marks[at : at + room]) for at in range(0, len(marks), room)]
    if len(marks) + len(legend) + 4 <= room:
        return [_labelled("hosts", Text.assemble(strips[0], "    ", legend))]
    shown = strips if len(strips) <= HOST_LINES else []
    return [_labelled("hosts", legend), *(_labelled("", strip) for strip in shown)]
