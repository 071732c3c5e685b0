"""A sweep's progress on stderr, as one line that a terminal or a notebook redraws."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

REDRAW_SECONDS = 0.2
LOG_SECONDS = 30  # where stderr is a file, which keeps every line


@contextmanager
def progress_bar(total: int, initial: int, shown: bool) -> Iterator[Callable[[int, int], None]]:
    """Gives a function that takes the numbers of finished and of failed items."""
    if not shown:
        yield lambda finished, failed: None
        return
    from tqdm import tqdm

    redraws = sys.stderr.isatty() or "ipykernel" in sys.modules
    pause = REDRAW_SECONDS if redraws else LOG_SECONDS
    bar = tqdm(
        total=total, initial=initial, unit="item", smoothing=0, miniters=0, mininterval=pause
    )
    with bar:

        def show(finished: int, failed: int) -> None:
            bar.postfix = f"{failed:,} failed" if failed else None
            bar.update(finished - bar.n)

        yield show
