"""The sizes from which a training file learns to take shorter batches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace

from mslite_train.compiler.backends.dynamic_sizes import StaticSizeError
from mslite_train.compiler.backends.ms.sizes import Variants
from mslite_train.compiler.frontends.source import Source
from mslite_train.compiler.ir import Graph, Shape
from mslite_train.compiler.passes.batch import batch_size_of
from mslite_train.compiler.trials.builds import Build, Labels, Trials, by_size, difference, labels_of
from mslite_train.errors import InputError, ModelError
from mslite_train.formats import msfile
from mslite_train.formats.msfile import sizes as stored
from mslite_train.formats.msfile.manifest import stored_manifest

_SHORTER, _UNITS, _SHARES = 3, (1, 2, 4, 8, 16, 32), (0, 0.3)


def _shorter(sizes: Mapping[str, int], unit: int, share: float) -> list[dict[str, int]]:
    """Multiples of `unit` with several remainders, down to that share of each size. No two axes change alike."""
    plans: list[dict[str, int]] = [{} for _ in range(_SHORTER)]
    for at, (label, size) in enumerate(sizes.items()):
        if (count := size // unit) < 3 or size % unit:
            return []
        least = max(int(share * count), 3)
        wanted = count - 1, (count + least - 3) // 8 * 4 + (count + 1) % 4, least, *range(count - 2, 1, -1)
        picks = [*dict.fromkeys(n for n in wanted if (least if share else 2) <= n < count)][:_SHORTER] or [2]
        for turn, plan in enumerate(plans):
            plan[label] = unit * picks[(turn + at) % len(picks)]
    return plans


def with_sizes(
    file: msfile.Graph,
    own: Graph,
    source: Source,
    shapes: Mapping[str, Shape],
    build: Build,
    finish: Callable[[Graph], msfile.Graph],
) -> tuple[msfile.Graph, str]:
    """`file` is what `finish` made of `own`. Its manifest gets the way to smaller sizes. The text says why not."""
    labels, manifest, result = labels_of(source), stored_manifest(file), file
    assert manifest
    if not (trials := Trials(own, shapes, labels, build)).sizes:
        return file, ""
    joined = by_size(labels, shapes, trials.sizes)
    for chosen in [labels, *[joined] * (joined != labels)]:
        trials = Trials(own, shapes, chosen, build)
        axes = {x.name: tuple(label if label in trials.sizes else None for label in chosen[x.name]) for x in own.inputs}
        try:
            if any(entry.biased for entry in manifest.constants.values()):
                raise StaticSizeError("its batch norms keep a variance that depends on the sizes")
            result, fields = _varied(file, axes, trials, own, finish)
            break
        except (StaticSizeError, ModelError, InputError) as reason:
            fields = {"closed": str(reason).rstrip(".")}
    manifest = replace(manifest, sizes=stored.packed(axes=axes, **fields))
    return manifest.attached_to(result), str(fields.get("closed", ""))


def _varied(
    file: msfile.Graph, axes: Labels, trials: Trials, own: Graph, finish: Callable[[Graph], msfile.Graph]
) -> tuple[msfile.Graph, dict[str, object]]:
    """A crop or a window may work otherwise below some size. Then the model takes none below those that were tried."""
    fault = StaticSizeError("its source could not be built for smaller sizes")
    for unit, share in itertools.product(_UNITS, _SHARES):
        plans, variants, count = _shorter(trials.sizes, unit, share), Variants(file, axes), 0
        for sizes in plans:
            if not (graph := trials.built(batch_size_of(own), sizes)):
                break
            if reason := difference(graph, own):
                fault = StaticSizeError(reason)
                if not count:
                    raise fault
                break
            variants.add(finish(graph))
            count += 1
        if count < _SHORTER:
            continue
        try:
            result, fields = variants.merged()
        except StaticSizeError as error:
            if share == _SHARES[-1]:
                raise
            fault = error
            continue
        least = {label: min(plan[label] for plan in plans) for label in trials.sizes} if share else {}
        return result, fields | {"unit": unit, "least": least}
    raise fault
