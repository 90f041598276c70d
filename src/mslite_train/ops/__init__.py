"""The operator table. A few operators have an entry, an `Op`, and the others are functions that compose those."""

# ruff: noqa: F403
from mslite_train.ops.foreign import *
from mslite_train.ops.functions import *
from mslite_train.ops.indexing import *
from mslite_train.ops.layers import *
from mslite_train.ops.movement import *
from mslite_train.ops.pointwise import *
from mslite_train.ops.products import *
from mslite_train.ops.recurrent import *
from mslite_train.ops.reductions import *
from mslite_train.ops.resampling import *
from mslite_train.ops.spatial import *
from mslite_train.ops.updates import *
from mslite_train.ops.windows import *
