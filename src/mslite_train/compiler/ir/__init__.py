"""The intermediate representation: the graph that frontends build, passes rewrite and backends write. Not public."""

from mslite_train.compiler.ir.bounds import UNBOUNDED, Bounds
from mslite_train.compiler.ir.graph import Graph, Term, ancestors, bounds_of, copy_values, evaluate, rebuild, rewrite
from mslite_train.compiler.ir.quant_params import QuantParams
from mslite_train.compiler.ir.scopes import Phase, scope
from mslite_train.compiler.ir.value import (
    BOOL,
    FLOAT,
    INT,
    Array,
    DType,
    Op,
    Operand,
    Role,
    Shape,
    Value,
    constant,
    empty,
    literal,
    operator_named,
    require,
)

__all__ = [
    "BOOL",
    "FLOAT",
    "INT",
    "UNBOUNDED",
    "Array",
    "Bounds",
    "DType",
    "Graph",
    "Op",
    "Operand",
    "Phase",
    "QuantParams",
    "Role",
    "Shape",
    "Term",
    "Value",
    "ancestors",
    "bounds_of",
    "constant",
    "copy_values",
    "empty",
    "evaluate",
    "literal",
    "operator_named",
    "rebuild",
    "require",
    "rewrite",
    "scope",
]
