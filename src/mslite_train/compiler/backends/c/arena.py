"""Plans the arena: the one static array that holds every intermediate tensor of a C export.

Each tensor gets a block of memory, and blocks that are never needed at the same time may overlap.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from mslite_train.compiler.backends.c.kernels import VIEW
from mslite_train.compiler.backends.program import Node, Program, Tensor
from mslite_train.compiler.ir import FLOAT, DType

_ALIGNMENT = 4
_SPAN = 64  # Placed blocks are indexed by spans of this many nodes, so that a long model is not searched whole.


@dataclass(eq=False)
class Block:
    """`size` bytes that are needed from the node `first` to the node `last`.

    A block with an `owner` is that input, output or constant. Any other lies in the arena, at `offset`.
    """

    size: int
    pool: DType  # The type of the array that it lies in. C lets only single bytes share memory with other types.
    first: int
    last: int
    owner: Tensor | None = None
    offset: int = 0


def _new_block(x: Tensor, first: int, owner: Tensor | None = None) -> Block:
    size = math.ceil(math.prod(x.shape) * x.dtype.itemsize / _ALIGNMENT) * _ALIGNMENT
    return Block(size, pool=x.dtype if x.dtype.itemsize > 1 else FLOAT, first=first, last=first, owner=owner)


def _reusable_block(node: Node, position: int, blocks: dict[Tensor, Block]) -> Block | None:
    """Return the block of an input that the node at `position` may write its result to."""
    input_blocks = [blocks[x] for x in node.inputs]
    if node.op == VIEW or node.attrs.get("continues"):  # Such a part of a concatenation fills in the previous part's.
        return input_blocks[-1]
    if node.attrs.get("in_place"):
        (y,) = node.outputs
        for x, block in zip(node.inputs, input_blocks, strict=True):
            is_free = block.last == position and not block.owner and input_blocks.count(block) == 1
            if is_free and (x.shape, x.dtype) == (y.shape, y.dtype):
                return block
    return None


def assign_blocks(program: Program) -> dict[Tensor, Block]:
    """Return each tensor's block. An output that is a view of another's memory shares it, and is copied later."""
    last_use: dict[Tensor, int] = {}
    for position, node in enumerate(program.nodes):
        last_use |= dict.fromkeys(node.inputs, position)
    last_use |= dict.fromkeys(program.outputs, len(program.nodes))
    blocks = {x: _new_block(x, 0, x) for x in program.tensors() if x.data is not None or x in program.inputs}
    for x, block in blocks.items():
        block.last = last_use.get(x, 0)
    for position, node in enumerate(program.nodes):
        for y in node.outputs:
            blocks[y] = _reusable_block(node, position, blocks) or _new_block(y, position)
            blocks[y].last = max(blocks[y].last, last_use[y])
    for y in program.outputs:
        blocks[y].owner = blocks[y].owner or y
    return blocks


def place_blocks(blocks: list[Block]) -> int:
    """Give each block the lowest free offset, the largest block first. Return the bytes that they take together."""
    placed_by_span: dict[int, list[Block]] = {}
    for block in sorted(blocks, key=lambda block: -block.size):
        spans = [placed_by_span.setdefault(n, []) for n in range(block.first // _SPAN, block.last // _SPAN + 1)]
        nearby = {other for span in spans for other in span}
        others = [other for other in nearby if other.first <= block.last and block.first <= other.last]
        for other in sorted(others, key=lambda other: other.offset):
            if other.offset >= block.offset + block.size:
                break
            block.offset = max(block.offset, other.offset + other.size)
        for span in spans:
            span.append(block)
    return max((block.offset + block.size for block in blocks), default=0)
