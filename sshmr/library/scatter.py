"""`client.scatter`: items that are sent to the hosts once, for many jobs."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from sshmr.coordinator.client import Client
from sshmr.coordinator.planning.scatter import ScatteredFiles
from sshmr.errors import UsageError
from sshmr.job import pickling


class Scattered:
    """Stands for the data in `client.map_reduce`, until the client closes."""

    def __init__(self, client: Client, data: Mapping[Any, Any] | Iterable[Any]) -> None:
        self.classes: list[type] = []
        self.definitions: set[Any] = set()  # of the caller's, which are in the data

        def store(folder: Path) -> None:
            self.definitions = pickling.store_data(folder, data, self.classes)

        self.files = ScatteredFiles(client, store)
        client.run_on_loop(self.files.spread)

    def __iter__(self) -> NoReturn:
        raise UsageError("scattered data is on the hosts", next="pass it to client.map_reduce")
