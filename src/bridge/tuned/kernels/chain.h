// Formulas that run together, a tile at a time, so that what passes between them stays in the nearest cache.
//
// Their elements form rows of one width. A formula has a number for each element, or one for each row.
#pragma once

#include "tuned/step.h"
#include "tuned/threads/thread_pool.h"

namespace bridge {

// The rows that a chain's formulas agree on.
struct Space {
  explicit Space(const Formula &first) : size(first.size), width(first.size) {}

  // Changes nothing if the formula does not fit.
  bool Admit(const Formula &formula);
  size_t rows() const { return size / width; }
  // How a formula of the full size reads a number for each row.
  Strided Repeated(uint32_t id) const;

  size_t size, width;
  bool exact = false, has_row_numbers = false;  // An exact width cannot be divided any more.
  size_t segment = 0;                           // The rows of each column sum, where that is not all.
};

class Chain {
 public:
  // `stored` are the results that anything else reads.
  Chain(const Values &values, const Space &space, const std::vector<Formula> &formulas, const Ids &stored);

  void Run(ThreadPool &pool) const;

 private:
  // A register, a part of a tensor, or the sums of a piece of the rows.
  struct Place {
    const lite::Tensor *tensor;
    size_t offset, row_step, column_step;  // In bytes.
    int strides = -1;                      // Into `strides_`, if the rows are not evenly spaced throughout.
    bool is_sum = false;
  };
  struct Instruction {
    Loop *loop;
    unsigned short places[4];  // The result, then the operands.
    enum : unsigned char { kRows, kFlat, kRowNumbers } form;
    float first, second;
  };
  struct Sum {
    const lite::Tensor *result;
    size_t offset, segments;
    float divisor;
  };
  class Builder;

  void RunPiece(size_t piece, float *sums, Scratch &scratch) const;

  std::vector<Place> places_;
  std::vector<Instruction> instructions_;
  std::vector<Strides> strides_;
  std::vector<Sum> sums_;
  std::vector<unsigned short> streams_;  // The large places whose tiles follow each other in memory.
  size_t rows_, width_, segment_;
  size_t run_;  // Within so many rows, each place is evenly spaced.
  size_t tile_rows_, tile_width_, register_floats_ = 0;
  size_t piece_rows_, piece_width_, down_, across_;  // The last two count the pieces of a segment.
  double cost_ = 0;
};

}  // namespace bridge
