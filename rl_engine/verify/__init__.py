"""Checks every op, on any back end and device, against a naive fp64 oracle.

    for case in verify.cases("gae"):
        result = verify.check(case, "native", "cpu")
        assert result.passed, result

Each op has one `Table`: an input builder, an oracle written from the op's contract, and its
cases. To cover a new op, write its table in a module of its own and list it in `catalog.py`.
"""

from rl_engine.verify.catalog import TABLES, cases, kernel_cases
from rl_engine.verify.inputs import Maker
from rl_engine.verify.runner import CaseResult, check
from rl_engine.verify.table import Case, Table
