"""What the planner must know of DuckDB's functions.

Asking DuckDB would double the planning time, so a test compares these lists with its catalogue.
"""

from typing import Any

from sshmr.query.syntax import Tree, function_name, walk


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The same function combines the partial results.
SELF_COMBINING = _names("sum min max bool_and bool_or bit_and bit_or bit_xor any_value")
# Their partial states are a few numbers, which DuckDB can export and combine.
WITH_STATE = _names(
    """avg mean favg fsum kahan_sum sumkahan product stddev stddev_pop stddev_samp var_pop var_samp
    variance sem skewness kurtosis kurtosis_pop corr covar_pop covar_samp regr_avgx regr_avgy
    regr_count regr_intercept regr_r2 regr_slope regr_sxx regr_sxy regr_syy
    approx_count_distinct"""
)
BY_EXTREME = {
    **dict.fromkeys(_names("arg_max argmax max_by"), "max"),
    **dict.fromkeys(_names("arg_min argmin min_by"), "min"),
}
# Their result depends only on how often each value occurs.
BY_VALUE = _names(
    """approx_quantile entropy histogram mad median mode quantile quantile_cont quantile_disc
    reservoir_quantile"""
)
AGGREGATES = SELF_COMBINING.union(
    WITH_STATE,
    BY_EXTREME,
    BY_VALUE,
    _names(
        """approx_top_k arbitrary arg_max_null arg_max_nulls_last arg_min_null
        arg_min_nulls_last array_agg bitstring_agg combine_aggr count count_if count_star countif
        decimal_average first group_concat histogram_exact last list listagg lttb string_agg
        sum_no_overflow variant_group_object percentile_cont percentile_disc
        geomean geometric_mean wavg weighted_avg json_group_array json_group_object
        json_group_structure variant_group_array"""
    ),
)
UNNESTING = _names("unnest unlist generate_subscripts regexp_split_to_table")
VOLATILE = _names(
    """current_connection_id current_query current_query_id current_transaction_id currval error
    gen_random_uuid nextval random setseed setval sleep_ms stats uuid uuidv4 uuidv7 vector_type
    write_log pg_sleep"""
)
# Written without brackets, so they parse as columns.
KEYWORDS = _names(
    """current_catalog current_date current_role current_schema current_time current_timestamp
    current_user localtime localtimestamp session_user user"""
)


def is_aggregate(node: Tree) -> bool:
    return function_name(node) in AGGREGATES or node.get("type") == "GROUPING_FUNCTION"


def has_aggregate(tree: Any) -> bool:
    return any(map(is_aggregate, walk(tree, into_queries=False)))


def has_unnest(tree: Any) -> bool:
    return any(function_name(node) in UNNESTING for node in walk(tree, into_queries=False))


def is_volatile(tree: Any) -> bool:
    """Whether evaluating it twice could give two results."""
    return any(function_name(node) in VOLATILE or node.get("sample") for node in walk(tree))
