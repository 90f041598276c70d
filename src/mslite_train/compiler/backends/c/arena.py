"""Gives each computed tensor a place in one block of memory, which tensors share if they are never needed together."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mslite_train.compiler.backends.c.kernels import VIEW
from mslite_train.compiler.backends.program import Program, Tensor
from mslite_train.compiler.ir import INT


@dataclass(eq=False)
class Block:
    """It is needed from the node `first` to the node `last`. `owner` is the input, output or constant that it is."""

    size: int
    whole: bool  # C forbids int32 to share memory with float.
    first: int
    last: int
    owner: Tensor | None = None
    start: int = 0


def _block(x: Tensor, first: int, owner: Tensor | None = None) -> Block:
    return Block(-(-math.prod(x.shape) * x.dtype.itemsize // 4) * 4, x.dtype == INT, first, first, owner)


def blocks_of(program: Program) -> dict[Tensor, Block]:
    """An output that is a view of another's memory has that one's block, and must be copied at the end."""
    end, needed = len(program.nodes), dict[Tensor, int]()
    for at, node in enumerate(program.nodes):
        needed |= dict.fromkeys(node.inputs, at)
    needed |= dict.fromkeys(program.outputs, end)
    blocks = {x: _block(x, 0, x) for x in program.tensors() if x.data is not None or x in program.inputs}
    for x, block in blocks.items():
        block.last = needed.get(x, 0)
    for at, node in enumerate(program.nodes):
        (y,), read = node.outputs, [blocks[x] for x in node.inputs]
        alike = (x for x in node.inputs if (x.shape, x.dtype) == (y.shape, y.dtype) and node.attrs.get("in_place"))
        free = [blocks[x] for x in alike if blocks[x].last == at and not blocks[x].owner and read.count(blocks[x]) == 1]
        shared = read[-1:] if node.op == VIEW or node.attrs.get("continues") else free
        blocks[y] = shared[0] if shared else _block(y, at)
        blocks[y].last = max(blocks[y].last, needed[y])
    for y in program.outputs:
        blocks[y].owner = blocks[y].owner or y
    return blocks


def placed(blocks: list[Block]) -> int:
    """Sets each start, the largest first and as low as it goes. Gives the bytes that they take together."""
    living: dict[int, list[Block]] = {}  # By stretches of nodes, so that a long model is not searched whole.
    for block in sorted(blocks, key=lambda block: -block.size):
        stretches = [living.setdefault(at, []) for at in range(block.first // 64, block.last // 64 + 1)]
        others = {b for stretch in stretches for b in stretch if b.first <= block.last and block.first <= b.last}
        for other in sorted(others, key=lambda other: other.start):
            if other.start >= block.start + block.size:
                break
            block.start = max(block.start, other.start + other.size)
        for stretch in stretches:
            stretch.append(block)
    return max((block.start + block.size for block in blocks), default=0)
