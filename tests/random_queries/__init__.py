"""Seeded random queries over random table histories, each compared with the plain query.

`values`, `histories`, `expressions`, `queries` and `cases` draw a case, with the help of `registry` and
`probe`. `checking` runs the case, `oracle` judges its rows, and `shrinker` makes a failing case small.
"""

from tests.random_queries.cases import Case
from tests.random_queries.checking import check
from tests.random_queries.histories import Compact, History, Insert, RollBack, Statement, Table

# What a printed case needs.
__all__ = ["Case", "Compact", "History", "Insert", "RollBack", "Statement", "Table", "check"]
