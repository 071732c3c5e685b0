"""`sshmr.Executor`."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

from sshmr import api
from sshmr.executor import ClientExecutor


class Executor(ClientExecutor):
    """An executor with a client of its own. It takes the keywords of `connect`."""

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[object] = (),
        **options: Any,
    ) -> None:
        client = api.connect(**options)
        try:
            checked = client._for_executor(max_workers, {})
            super().__init__(client._client, checked, initializer, initargs)
        except BaseException:
            client.close()
            raise

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait, cancel_futures=cancel_futures)
        if wait:
            self._client.close()
        else:
            threading.Thread(target=self.shutdown).start()
