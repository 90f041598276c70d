"""The arithmetic that a step needs, and how fast one core could do it."""

import math
import subprocess

from mslite_train.formats.msfile import load
from mslite_train.formats.msfile.shapes import infer

PROGRAM = """
#include <chrono>
#include <cstdio>
#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__x86_64__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
using Vector = float __attribute__((vector_size(kBytes)));
int main(int count, char **) {
  Vector sums[12], factor = Vector{} + 0.5f * count;
  double best = 0;
  for (int i = 0; i < 12; ++i) sums[i] = factor * float(i);
  for (int round = 0; round < 100; ++round) {
    const auto start = std::chrono::steady_clock::now();
    for (int turn = 0; turn < 1000000; ++turn) {
      for (Vector &sum : sums) sum = sum * factor + factor;
    }
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    const double rate = 12e6 * kBytes / 2 / seconds.count();
    best = rate > best ? rate : best;
  }
  for (Vector &sum : sums) factor += sum;
  printf("%f %f", best, factor[0]);
}
"""


def peak_rate(work):
    """Operations a second, in a loop of multiply-adds on the widest registers."""
    flags = ["-O3", "-march=native", "-ffp-contract=fast", "-x", "c++", "-"]
    subprocess.run(["c++", *flags, "-o", work / "peak"], input=PROGRAM, text=True, check=True)
    return float(subprocess.run([work / "peak"], capture_output=True, check=True).stdout.split()[0])


def operations(path):
    """Those of the products and convolutions in a training file, with the taps that fall on padding."""
    graph, total = load(path)[0], 0
    shapes = [value.shape for value in infer(graph)]
    for node in graph.nodes:
        first, second, result = (shapes[index] for index in (*(node.inputs * 2)[:2], node.outputs[0]))
        if node.op == "MatMulFusion":
            total += math.prod(result) * first[-2 if node.attrs["transpose_a"] else -1]
        elif node.op.startswith("Conv2D"):
            filters = result if "Filter" in node.op else second
            total += math.prod(result if node.op == "Conv2DFusion" else first) * math.prod(filters[1:])
    return 2 * total
