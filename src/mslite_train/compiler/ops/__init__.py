"""The operator table. A few operators have an entry, an `Op`, and the others are functions that compose those."""

# ruff: noqa: F403
from mslite_train.compiler.ops.contractions import *
from mslite_train.compiler.ops.foreign import *
from mslite_train.compiler.ops.functions import *
from mslite_train.compiler.ops.indexing import *
from mslite_train.compiler.ops.layers import *
from mslite_train.compiler.ops.movement import *
from mslite_train.compiler.ops.pointwise import *
from mslite_train.compiler.ops.recurrent import *
from mslite_train.compiler.ops.reductions import *
from mslite_train.compiler.ops.resampling import *
from mslite_train.compiler.ops.spatial import *
from mslite_train.compiler.ops.updates import *
from mslite_train.compiler.ops.windows import *
