"""Print the benchmark tables: python benchmarks/run.py [TABLE [TEXT]]

Without arguments, all tables. TEXT picks the rows whose names contain it.
"""

import sys

import convex
import families
import intervals
import many
import robust
import structured
import sweep
import workbench
from harness import print_table

TABLES = {
    "core": convex.core,
    "shapes": convex.shapes,
    "tables": convex.tables,
    "memory": convex.memory,
    "cvxpy": sweep.against_cvxpy,
    "growth": sweep.growth,
    "structured": structured.structured,
    "long_signals": structured.long_signals,
    "families": families.families,
    "many": many.many,
    "wide_tuning": many.wide_tuning,
    "functions": many.functions,
    "combinatorial": robust.combinatorial,
    "paths": workbench.paths,
    "tuning": workbench.tuning,
    "interfaces": workbench.interfaces,
    "coverage": intervals.coverage,
}

for name in sys.argv[1:2] or TABLES:
    print(f"\n## {name}\n")
    if (cases := TABLES[name]()) is not None:
        print_table(cases, *sys.argv[2:])
