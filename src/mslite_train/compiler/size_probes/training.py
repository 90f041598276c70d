"""Lets a training file take inputs that are shorter than those it was built for, such as a batch of short texts.

The file is compiled again for three smaller sizes. Comparing the results shows which constants depend on the sizes, and
by which formulas. Those go into the manifest, so that the runtime can shrink the file without the source.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeAlias

from mslite_train.compiler.backends.dynamic_sizes import StaticSizeError
from mslite_train.compiler.backends.ms.sizes import SizeVariants
from mslite_train.compiler.frontends.source import Source
from mslite_train.compiler.ir import Graph, Shape
from mslite_train.compiler.passes.batch import batch_size_of
from mslite_train.compiler.size_probes.builds import (
    AxisNames,
    BuildNetwork,
    ProbeBuilder,
    axis_names_of,
    structural_difference,
)
from mslite_train.errors import InputError, ModelError
from mslite_train.formats import msfile
from mslite_train.formats.msfile import sizes as stored_sizes
from mslite_train.formats.msfile.manifest import read_manifest

CompileFile: TypeAlias = Callable[[Graph], msfile.Graph]  # Makes a training file of a network.

_PROBE_COUNT = 3
_UNITS = (1, 2, 4, 8, 16, 32)  # Strides may allow only multiples of one of these.
# How far down the probes go, as a fraction of the training size. A crop or a window may work differently below some
# size. The second fraction then applies, and the model takes no size below those that were tried.
_MIN_FRACTIONS = (0, 0.3)


def with_dynamic_sizes(
    file: msfile.Graph,
    network: Graph,
    source: Source,
    shapes: Mapping[str, Shape],
    build: BuildNetwork,
    compile_file: CompileFile,
) -> tuple[msfile.Graph, str]:
    """Return `file` with the formulas for smaller sizes in its manifest, and a clause on why not if that fails.

    `network` is what `build` gave for `shapes`, and `file` is what `compile_file` made of that.
    """
    manifest = read_manifest(file)
    assert manifest
    builder = ProbeBuilder(network, shapes, axis_names_of(source), build)
    if not builder.training_sizes:
        return file, ""
    for candidate in filter(None, (builder, builder.with_equal_sizes_tied())):
        axes = _non_batch_axis_names(candidate)
        try:
            if any(entry.biased for entry in manifest.constants.values()):
                raise StaticSizeError("its batch norms keep a variance that depends on the sizes")
            dynamic_file, fields = _find_size_formulas(file, axes, candidate, compile_file)
        except (StaticSizeError, ModelError, InputError) as error:
            why_static = str(error).rstrip(".")
        else:
            return replace(manifest, sizes=stored_sizes.encode_sizes(axes=axes, **fields)).attached_to(dynamic_file), ""
    return replace(manifest, sizes=stored_sizes.encode_sizes(axes=axes, closed=why_static)).attached_to(
        file
    ), why_static


def _non_batch_axis_names(builder: ProbeBuilder) -> AxisNames:
    return {
        x.name: tuple(axis if axis in builder.training_sizes else None for axis in builder.axis_names[x.name])
        for x in builder.network.inputs
    }


def _find_size_formulas(
    file: msfile.Graph, axes: AxisNames, builder: ProbeBuilder, compile_file: CompileFile
) -> tuple[msfile.Graph, dict[str, object]]:
    """Try plans of probes until one works. Return the file that can shrink, and the manifest's fields for its sizes."""
    failure = StaticSizeError("its source could not be built for smaller sizes")
    for unit, min_fraction in itertools.product(_UNITS, _MIN_FRACTIONS):
        plan = _plan_probes(builder.training_sizes, unit, min_fraction)
        variants = SizeVariants(file, axes)
        added, difference = _add_probes(variants, plan, builder, compile_file)
        if difference:
            failure = StaticSizeError(difference)
            if not added:  # Even the first probe has other operators, so no other plan will do better.
                raise failure
        if added < _PROBE_COUNT:
            continue
        try:
            dynamic_file, fields = variants.merged()
        except StaticSizeError as error:
            if min_fraction == _MIN_FRACTIONS[-1]:
                raise
            failure = error
            continue
        smallest = {dimension: min(sizes[dimension] for sizes in plan) for dimension in builder.training_sizes}
        return dynamic_file, fields | {"unit": unit, "least": smallest if min_fraction else {}}
    raise failure


def _add_probes(
    variants: SizeVariants, plan: list[dict[str, int]], builder: ProbeBuilder, compile_file: CompileFile
) -> tuple[int, str]:
    """Add the plan's files to `variants` until one fails. Return how many were added, and how that one differs."""
    batch_size = batch_size_of(builder.network)
    for added, sizes in enumerate(plan):
        probe = builder.build(batch_size, sizes)
        if not probe:
            return added, ""
        if difference := structural_difference(probe, builder.network):
            return added, difference
        variants.add(compile_file(probe))
    return len(plan), ""


def _plan_probes(training_sizes: Mapping[str, int], unit: int, min_fraction: float) -> list[dict[str, int]]:
    """Return each probe's sizes, which are multiples of `unit`. There are none if a training size does not allow it."""
    plan: list[dict[str, int]] = [{} for _ in range(_PROBE_COUNT)]
    for index, (dimension, size) in enumerate(training_sizes.items()):
        if size < 3 * unit or size % unit:
            return []
        multiples = _smaller_counts(size // unit, min_fraction)
        # Each dimension takes its sizes in another order, so that no two change alike.
        for probe_index, sizes in enumerate(plan):
            sizes[dimension] = unit * multiples[(probe_index + index) % len(multiples)]
    return plan


def _smaller_counts(count: int, min_fraction: float) -> list[int]:
    """Return up to three numbers below `count`: the next one, one halfway down, and a small one."""
    small = max(int(min_fraction * count), 3)
    halfway = (count + small - 3) // 8 * 4 + (count + 1) % 4  # Modulo 4, it differs from `count` and from `count - 1`.
    lower_limit = small if min_fraction else 2
    candidates = (count - 1, halfway, small, *range(count - 2, 1, -1))
    distinct = list(dict.fromkeys(n for n in candidates if lower_limit <= n < count))
    return distinct[:_PROBE_COUNT] or [2]
