"""The compiler's passes: functions that analyze a graph, or return a rewritten one. Not a public interface.

A pass named `with_x` or `without_x` returns a new graph. Most do so through `ir.rewrite`, which calls a rule for each
node `y` with that node's already rewritten `inputs`. The rule returns the node's replacement, or None to keep it.
"""
