"""A list that stays small when it describes hundreds of thousands of files."""

from __future__ import annotations

import json
import zlib
from typing import Any, Iterable, Sequence

PAGE_ITEMS = 1000


class PagedList(Sequence[Any]):
    """JSON values, compressed a page at a time. Reading them in order is quick."""

    def __init__(self, items: Iterable[Any] = (), pages: Iterable[bytes] = ()) -> None:
        """`pages` are full ones from another list, and `items` follow them."""
        self.pages = list(pages)
        self.rest: list[Any] = []  # not yet a full page
        self._open: tuple[int, list[Any]] = -1, []
        for item in items:
            self.append(item)

    def append(self, item: Any) -> None:
        self.rest.append(item)
        if len(self.rest) == PAGE_ITEMS:
            self.pages.append(zlib.compress(json.dumps(self.rest).encode(), 1))
            self.rest = []

    def __len__(self) -> int:
        return len(self.pages) * PAGE_ITEMS + len(self.rest)

    def __getitem__(self, index: Any) -> Any:
        number, position = divmod(range(len(self))[index], PAGE_ITEMS)
        if number == len(self.pages):
            return self.rest[position]
        page = self._open  # read once, since the progress display has a thread of its own
        if page[0] != number:
            self._open = page = number, json.loads(zlib.decompress(self.pages[number]))
        return page[1][position]
