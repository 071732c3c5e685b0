"""The sshmr command, changed to hold every copy back until the last map has finished."""

from sshmr.cli import main
from sshmr.scheduler import transfers
from sshmr.scheduler.in_flight import Host, Routes
from sshmr.scheduler.ledger import Shard
from sshmr.scheduler.state import State

serve = transfers._serve


def serve_after_the_maps(board: State, host: Host, routes: Routes, shard: Shard) -> None:
    if not shard.exchange.unfinished:
        serve(board, host, routes, shard)


transfers._serve = serve_after_the_maps
main()
