// A chain runs several formulas (see step.h) in one pass over memory, so that what passes between them stays in the
// L1 cache. It is a small program: its instructions are the loops of wide/instructions.cc.
//
// A chain sees its elements as a matrix. It cuts that into *pieces*, which are the tasks for the threads, and each
// piece into *tiles*. All instructions run on one tile before the next tile begins. Intermediate results live in
// *registers*: scratch arrays of one tile's size.
#pragma once

#include "tuned/kernels/feed.h"
#include "tuned/step.h"

namespace bridge {

// The matrix that a chain's formulas agree on. Each formula has a value for each element, or one for each row.
struct IterationSpace {
  explicit IterationSpace(const Formula &first) : size(first.size), width(first.size) {}

  // Narrows the rows as far as the formula needs. If the formula cannot fit, it changes nothing and returns false.
  bool TryAdd(const Formula &formula);
  size_t rows() const { return size / width; }

  size_t size, width;
  bool width_is_fixed = false;    // A softmax or a sum has set the width.
  bool needs_whole_rows = false;  // Some value belongs to a whole row, so a tile cannot hold part of one.
  size_t segment = 0;             // How many rows go into each column sum, or 0 for all of them.
};

class Chain {
 public:
  static constexpr size_t kMaxFormulas = 48;

  // `stored` lists the results that must be written to their tensors. The others live in registers only. With
  // `batch_invariant`, a column sum adds its rows in one order, however many segments there are.
  Chain(const Values &values, const IterationSpace &space, const std::vector<Formula> &formulas, const Ids &stored,
        bool batch_invariant);

  void Run(ThreadPool &pool, const Feed &feed = {}) const;
  // Whether Run can take a feed for that operand, since each piece reads the next part of it.
  bool ReadsInOrder(const lite::Tensor &operand) const;
  // Keeps a result in a register and no longer stores it, if its layout allows. Sums keep the order of their terms.
  bool TryDiscard(const lite::Tensor &result);
  // Whether `result` may share the memory of `operand`: each element is read for the last time before it is written.
  bool CanOverwrite(const lite::Tensor &operand, const lite::Tensor &result) const;

 private:
  using LocationIndex = unsigned short;

  // Where an operand or a result lies: in a tensor, in a register, or in a piece's partial column sums.
  struct Location {
    const lite::Tensor *tensor;            // It is null for the last two.
    size_t offset, row_step, column_step;  // They count bytes.
    int row_strides = -1;                  // An index into `row_strides_`, if one step cannot reach all rows.
    bool is_sum = false;
  };
  // How an instruction's loop sees a tile.
  enum class Form : unsigned char {
    kRows,    // It goes row by row.
    kFlat,    // All its locations are contiguous, so the tile is one long row.
    kPerRow,  // It computes one value for each of the tile's rows.
  };
  struct Instruction {
    TileLoop *loop;
    LocationIndex locations[4];  // The result, then the operands.
    Form form;
    float alpha, beta;
  };
  struct ColumnSum {
    const lite::Tensor *result;
    size_t offset;    // Where it lies among a band's partial sums.
    size_t segments;  // The rows of the result.
    float divisor;
  };
  class Builder;

  // The floats that the partial sums of one band take. A band is a row of pieces.
  size_t BandSumFloats() const { return sums_.size() * RoundUp(width_, kMaxLanes); }
  void RunPiece(size_t piece, float *partial_sums, Scratch &scratch) const;
  void FinishSum(const ColumnSum &sum, const float *partial_sums, size_t bands) const;

  std::vector<Location> locations_;
  std::vector<Instruction> instructions_;
  std::vector<Strides> row_strides_;
  std::vector<ColumnSum> sums_;
  std::vector<LocationIndex> streams_;  // The large contiguous tensors, whose next tiles are worth prefetching.
  size_t rows_, width_, segment_;
  size_t even_rows_;  // Within each block of so many rows, all locations have evenly spaced rows.
  size_t tile_rows_, tile_width_, register_floats_ = 0;
  size_t piece_rows_, piece_width_;
  size_t pieces_down_, pieces_across_;  // They count the pieces of one segment.
  double cost_ = 0;
};

}  // namespace bridge
