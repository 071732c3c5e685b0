import re
from collections import Counter


def test_books(plan_real_data):
    words = Counter()
    for book in plan_real_data("books/pg-*.txt", "lines"):
        words.update(re.findall(r"[^\W\d_]+", "\n".join(book.records())))
    assert (words.total(), len(words)) == (623_948, 22_107)


def test_log_in_two_splits(plan_real_data):
    (log,) = plan_real_data("logs/access.log", "lines")
    lines = log.records(0, 1_000_000) + log.records(1_000_000)
    sizes = [line.split()[9] for line in lines]
    assert len(lines) == 10_000
    assert sum(int(size) for size in sizes if size != "-") == 2_747_282_740


def test_flights(plan_real_data):
    airports, routes = (table.records() for table in plan_real_data("flights/*.csv", "csv"))
    assert {"0E0", "0E8"} <= {airport["iata"] for airport in airports}
    assert (len(routes), sum(int(route["count"]) for route in routes)) == (5_366, 7_009_728)


def test_terms(plan_real_data):
    (terms,) = plan_real_data("table/terms.csv", "csv")
    statuses = Counter(row["status"] for row in terms.records())
    assert statuses == {"deprecated": 271, "recommended": 244, "superseded": 94}
    assert terms.piped().count(b"\n") == 609
