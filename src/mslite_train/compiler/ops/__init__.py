"""The operator table.

The primitive operators are `Op`s, each with its shape rule, NumPy definition and gradient. So are the composites, which
stay whole for the backends that have an operator for them. All others are functions that compose those, and so need no
gradient or backend support of their own.
"""

# ruff: noqa: F403
from mslite_train.compiler.ops.attention import *
from mslite_train.compiler.ops.composites import *
from mslite_train.compiler.ops.contractions import *
from mslite_train.compiler.ops.foreign import *
from mslite_train.compiler.ops.functions import *
from mslite_train.compiler.ops.indexing import *
from mslite_train.compiler.ops.layers import *
from mslite_train.compiler.ops.lookups import *
from mslite_train.compiler.ops.movement import *
from mslite_train.compiler.ops.norms import *
from mslite_train.compiler.ops.pointwise import *
from mslite_train.compiler.ops.recurrent import *
from mslite_train.compiler.ops.reductions import *
from mslite_train.compiler.ops.resampling import *
from mslite_train.compiler.ops.resizing import *
from mslite_train.compiler.ops.rounding import *
from mslite_train.compiler.ops.sizes import *
from mslite_train.compiler.ops.spatial import *
from mslite_train.compiler.ops.spectrograms import *
from mslite_train.compiler.ops.updates import *
from mslite_train.compiler.ops.windows import *
