"""Each shape of query keeps its plan, so that no query falls back to one task unnoticed.

After a deliberate change, UPDATE_PLANS=1 rewrites plans.txt. Read its diff.
"""

import os
import re
from pathlib import Path

import pytest

from sshmr.query.job import describe_stages
from tests.sql.chain import Chain
from tests.sql.generator import over_files, write_tables

STORE = Path(__file__).with_name("plans.txt")
PLANS = dict(entry.partition("\n")[::2] for entry in STORE.read_text().strip().split("\n\n"))
# Of the tables' 300, 120 and 12 rows, only the last are few enough for every host.
MOST = 20


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_tables(1, [folder := tmp_path_factory.mktemp("tables")])
    yield folder
    if os.environ.get("UPDATE_PLANS"):
        STORE.write_text("\n\n".join(map("\n".join, PLANS.items())) + "\n")


def outline(query):
    """Leaves out the steps' select lists, and the steps that have nothing else."""
    for statement in (one for stage in query["stages"] for one in stage["statements"]):
        steps = ((name, from_clause(sql)) for name, sql in statement["steps"])
        statement["steps"] = [step for step in steps if not re.fullmatch(r"… FROM \w+", step[1])]
    return "\n".join(f"  {line}" for line in describe_stages(query, "map"))


def from_clause(sql):
    if re.match("SELECT (DISTINCT|\\*)|FROM", sql) or "(SELECT" in sql or " OVER " in sql:
        return sql
    return re.sub(r"^SELECT .*? FROM ", "… FROM ", sql)


@pytest.mark.parametrize("query", PLANS)
def test_the_stored_plan(folder, query):
    with Chain(over_files(query), folder) as chain:
        plan = outline(chain.compile(most=MOST))
    if os.environ.get("UPDATE_PLANS"):
        PLANS[query] = plan
    assert plan == PLANS[query]
