"""Plans the arena: the one static array that holds every intermediate tensor of a C export.

Each tensor gets a block of memory, and blocks that are never needed at the same time may overlap. A node's attributes
allow more, where it is the last to read an input. With `in_place`, its result may take that input's block. With `lead`,
its result may overlap its first input, if it begins at least that many bytes before it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from mslite_train.compiler.backends.c.kernels import VIEW
from mslite_train.compiler.backends.program import Node, Program, Tensor
from mslite_train.compiler.ir import FLOAT, DType

_ALIGNMENT = 4
_SPAN = 64  # Placed blocks are indexed by spans of this many nodes, so that a long model is not searched whole.
_MAX_PLACEMENTS = 2000  # Of single blocks, in the search for a better order.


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
    successor: Block | None = None  # The result that may overwrite this block, if it begins `lead` bytes earlier.
    lead: int = 0


def _aligned(size: int) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT


def _new_block(x: Tensor, first: int, owner: Tensor | None = None) -> Block:
    size = _aligned(math.prod(x.shape) * x.dtype.itemsize)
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
            blocks[y].last = max(blocks[y].last, last_use.get(y, position))
        if "lead" in node.attrs:
            source, *others = (blocks[x] for x in node.inputs)
            if source.last == position and source not in others:
                source.successor = blocks[node.outputs[0]]
                source.lead = _aligned(node.attrs["lead"])
    for y in program.outputs:
        blocks[y].owner = blocks[y].owner or y
    return blocks


def _barred_offsets(block: Block, other: Block) -> tuple[int, int]:
    """Return the bounds between which `block` must not begin, given `other`. The bounds themselves are allowed."""
    below = min(block.lead, other.size) if block.successor is other else other.size
    above = min(other.lead, block.size) if other.successor is block else block.size
    return other.offset - above, other.offset + below


def _blame(block: Block) -> int:
    """How much `block` is the cause of a large arena. A small one at the top usually just lies on a large one."""
    return block.offset + block.size + block.size // 8 if block.offset else 0


def _place_in_order(blocks: list[Block]) -> int:
    """Give each block in turn the lowest free offset. Return the bytes that they take together."""
    placed_by_span: dict[int, list[Block]] = {}
    for block in blocks:
        spans = [placed_by_span.setdefault(n, []) for n in range(block.first // _SPAN, block.last // _SPAN + 1)]
        nearby = {other for span in spans for other in span}
        others = [other for other in nearby if other.first <= block.last and block.first <= other.last]
        block.offset = 0
        for low, high in sorted(_barred_offsets(block, other) for other in others):
            if low < block.offset < high:
                block.offset = high
        for span in spans:
            span.append(block)
    return max(block.offset + block.size for block in blocks)


def place_blocks(blocks: list[Block]) -> int:
    """Give the blocks their offsets, and return the bytes that they take together.

    The result depends on the order, so several are tried. One search starts from the largest block, and one from the
    latest, which puts each result below the input that it overwrites. After each attempt, a block that sticks out at
    the top goes first.
    """
    if not blocks:
        return 0
    largest_first = sorted(blocks, key=lambda block: (-block.size, -block.first))
    latest_first = sorted(blocks, key=lambda block: (-block.first, -block.size))
    attempts = []
    for order in (largest_first, latest_first):
        for _ in range(max(1, min(len(blocks), _MAX_PLACEMENTS // len(blocks)))):
            attempts.append((_place_in_order(order), order))
            culprit = max(order, key=_blame)
            order = [culprit, *(block for block in order if block is not culprit)]
    _, best_order = min(attempts, key=lambda attempt: attempt[0])
    return _place_in_order(best_order)
