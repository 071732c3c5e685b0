"""Cuts a query into steps that run on the maps, in each partition, or in one task.

One plan is always right: gather the tables to one task and run the query there (`gather`). A
SELECT whose names can all be resolved (`names`) is instead taken apart into joins, groups,
windows and a sort (`queries`), each of which moves rows only as far as it must. Relations that
may be small are computed on the spot (`Builder.fetch`), so the rest is planned from real sizes.
`stages` then lays the steps out along the scheduler's chain of shuffles.
"""
