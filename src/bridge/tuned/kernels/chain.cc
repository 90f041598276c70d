// Compiles formulas into a chain's instructions and locations, and runs those tile by tile.
#include "tuned/kernels/chain.h"

#include <map>

namespace bridge {
namespace {

constexpr size_t kTileFloats = 1024;
constexpr size_t kMaxLocations = 256;
static_assert(5 * Chain::kMaxFormulas <= kMaxLocations, "A formula adds up to five locations.");
constexpr size_t kMinStreamFloats = 1 << 16;  // Smaller tensors are likely to be in a cache.
// These are the costs of an instruction for each element, and the cost that a piece should have.
constexpr double kCheapElementCost = 0.05, kCostlyElementCost = 0.5, kPieceCost = 20e3;
constexpr size_t kMaxPieces = 32;

}  // namespace

bool IterationSpace::TryAdd(const Formula &formula) {
  if (formula.size != size) {
    // Only an element-wise formula with a value for each row may have another size.
    if (!width_is_fixed || formula.size != rows() || formula.width) return false;
    needs_whole_rows = true;
    return true;
  }
  // A row must not cross the end of any view's innermost axis.
  size_t run = size;
  for (const StridedView &view : formula.operands) run = std::gcd(run, view.axes.Inner().size);
  if (!formula.width) run = std::gcd(run, formula.result.axes.Inner().size);
  const size_t new_width = formula.width ? formula.width : std::min(run, width);
  if (width % new_width || run % new_width || (width_is_fixed && new_width != width)) return false;
  if (formula.segment && formula.segment != size / new_width) {
    if (segment && segment != formula.segment) return false;
    segment = formula.segment;
  }
  width = new_width;
  if (formula.width) width_is_fixed = true;
  if (formula.opcode == Opcode::kRowSum || formula.opcode == Opcode::kSoftmax) needs_whole_rows = true;
  return true;
}

// Fills in a chain's instructions and locations. Throughout, `per_row` says that there is one value for each row.
class Chain::Builder {
 public:
  Builder(Chain &chain, const Values &values, const IterationSpace &space, const Ids &stored)
      : chain_(chain), values_(values), space_(space), stored_(stored) {}

  void Compile(const std::vector<Formula> &formulas) {
    std::map<uint32_t, const Formula *> last_reader;
    for (const Formula &formula : formulas) {
      for (const StridedView &view : formula.operands) last_reader[view.id] = &formula;
    }
    for (const Formula &formula : formulas) {
      CompileFormula(formula);
      for (const StridedView &view : formula.operands) {
        const auto result = results_.find(view.id);
        if (result == results_.end() || last_reader[view.id] != &formula) continue;
        ReleaseIfRegister(result->second);
        results_.erase(result);
      }
    }
  }

 private:
  struct KnownView {
    StridedView view;
    bool per_row;
    LocationIndex location;
  };

  bool IsBool(uint32_t id) const { return values_[id].type != kFloat32; }
  std::vector<LocationIndex> &FreeRegisters(bool per_row) { return per_row ? free_row_registers_ : free_registers_; }

  LocationIndex AddLocation(Location location) {
    chain_.locations_.push_back(location);
    return chain_.locations_.size() - 1;
  }

  LocationIndex TakeRegister(bool per_row) {
    std::vector<LocationIndex> &free = FreeRegisters(per_row);
    if (!free.empty()) {
      const LocationIndex index = free.back();
      free.pop_back();
      return index;
    }
    const size_t width = per_row ? 1 : chain_.tile_width_;
    const size_t offset = chain_.register_floats_;
    chain_.register_floats_ += RoundUp(chain_.tile_rows_ * width, kMaxLanes);
    return AddLocation({nullptr, offset * sizeof(float), width * sizeof(float), per_row ? 0 : sizeof(float)});
  }

  void ReleaseIfRegister(LocationIndex index) {
    const Location &location = chain_.locations_[index];
    if (!location.tensor) FreeRegisters(/*per_row=*/location.column_step == 0).push_back(index);
  }

  LocationIndex LocationOf(const StridedView &view, bool per_row) {
    for (const KnownView &known : known_views_) {
      if (known.view == view && known.per_row == per_row) return known.location;
    }
    const size_t element_bytes = IsBool(view.id) ? 1 : sizeof(float);
    const Shape matrix{static_cast<int>(chain_.rows_), per_row ? 1 : static_cast<int>(chain_.width_)};
    const std::vector<Strides> axes = *view.axes.Split(matrix);
    Strides rows = axes[0];
    for (Stride &axis : rows) axis.step *= element_bytes;
    Location location{&values_[view.id], view.offset * element_bytes, rows.Inner().step,
                      axes[1].Inner().step * element_bytes};
    if (rows.size() > 1) {
      location.row_strides = chain_.row_strides_.size();
      chain_.row_strides_.push_back(rows);
      chain_.even_rows_ = std::gcd(chain_.even_rows_, rows.Inner().size);
    }
    if (location.row_step && location.column_step) chain_.cost_ += MemoryCost(space_.size) / 2;
    const LocationIndex index = AddLocation(location);
    known_views_.push_back({view, per_row, index});
    const bool is_contiguous = view.axes == StridedView::Contiguous(values_, view.id).axes;
    if (is_contiguous && !per_row && !IsBool(view.id) && space_.size >= kMinStreamFloats)
      chain_.streams_.push_back(index);
    return index;
  }

  // Appends an instruction. `locations` has the result, then the operands.
  void Emit(Opcode opcode, bool per_row, const std::vector<LocationIndex> &locations, float alpha = 0, float beta = 0) {
    Instruction instruction{nullptr, {}, per_row ? Form::kPerRow : Form::kFlat, alpha, beta};
    std::fill_n(instruction.locations, std::size(instruction.locations), locations[0]);  // For operands that it lacks.
    unsigned broadcast = 0;
    for (size_t position = 0; position < locations.size(); ++position) {
      instruction.locations[position] = locations[position];
      const Location &location = chain_.locations_[locations[position]];
      const size_t inner_step = per_row ? location.row_step : location.column_step;
      if (position > 0 && inner_step == 0) broadcast |= 1 << (position - 1);
      const bool is_flat = opcode < Opcode::kSoftmax && location.row_step == location.column_step * chain_.tile_width_;
      if (!per_row && !is_flat) instruction.form = Form::kRows;
    }
    instruction.loop = BRIDGE_WIDEST(LoopFor)(opcode, broadcast);
    chain_.instructions_.push_back(instruction);
    chain_.cost_ += per_row ? 0 : space_.size * (IsCostly(opcode) ? kCostlyElementCost : kCheapElementCost);
  }

  // Returns where the operand's floats lie. A bool tensor is converted into a register, which joins `temporaries`.
  LocationIndex ReadOperand(const StridedView &view, bool per_row, std::vector<LocationIndex> &temporaries) {
    if (const auto result = results_.find(view.id); result != results_.end()) return result->second;
    const LocationIndex source = LocationOf(view, per_row);
    if (!IsBool(view.id)) return source;
    const bool once_per_row = per_row || values_[view.id].ElementsNum() == 1;
    const LocationIndex floats = TakeRegister(once_per_row);
    Emit(Opcode::kFromBool, once_per_row, {floats, source});
    temporaries.push_back(floats);
    return floats;
  }

  void CompileFormula(const Formula &formula) {
    const bool per_row = formula.size != space_.size;
    const uint32_t id = formula.result.id;
    std::vector<LocationIndex> locations(1), temporaries;
    for (const StridedView &view : formula.operands) locations.push_back(ReadOperand(view, per_row, temporaries));
    if (formula.opcode == Opcode::kColumnSum) {
      const size_t offset = chain_.BandSumFloats();
      chain_.sums_.push_back({&values_[id], offset, chain_.rows_ / formula.segment, formula.alpha});
      Location partial_sums{nullptr, offset * sizeof(float), 0, sizeof(float)};
      partial_sums.is_sum = true;
      locations[0] = AddLocation(partial_sums);
      return Emit(formula.opcode, /*per_row=*/false, locations);
    }
    const bool result_per_row = per_row || formula.opcode == Opcode::kRowSum;
    const bool is_stored = Contains(stored_, id);
    const LocationIndex result =
        is_stored && !IsBool(id) ? LocationOf(formula.result, result_per_row) : TakeRegister(result_per_row);
    locations[0] = result;
    Emit(formula.opcode, per_row, locations, formula.alpha, formula.beta);
    const Clamp clamp = formula.clamp;
    if (clamp != kNoClamp) Emit(Opcode::kClamp, per_row, {result, result}, clamp.low, clamp.high);
    if (is_stored && IsBool(id)) Emit(Opcode::kToBool, per_row, {LocationOf(formula.result, per_row), result});
    results_[id] = result;
    for (LocationIndex index : temporaries) ReleaseIfRegister(index);
  }

  Chain &chain_;
  const Values &values_;
  const IterationSpace &space_;
  const Ids &stored_;
  std::map<uint32_t, LocationIndex> results_;  // The results so far that are still alive, by their tensor's id.
  std::vector<KnownView> known_views_;
  std::vector<LocationIndex> free_registers_, free_row_registers_;
};

Chain::Chain(const Values &values, const IterationSpace &space, const std::vector<Formula> &formulas, const Ids &stored,
             bool batch_invariant)
    : rows_(space.rows()), width_(space.width), segment_(space.segment ? space.segment : rows_), even_rows_(rows_) {
  tile_width_ = space.needs_whole_rows || width_ < 2 * kTileFloats ? width_ : kTileFloats;
  tile_rows_ = std::clamp<size_t>(kTileFloats / tile_width_, 1, segment_);
  Builder(*this, values, space, stored).Compile(formulas);
  // The cut into pieces must not depend on the threads, because it decides in which order column sums are added.
  const size_t min_pieces = cost_ > kSmallJobCost ? 2 : 1;
  const size_t pieces = std::clamp<size_t>(cost_ / kPieceCost, min_pieces, kMaxPieces);
  const size_t pieces_per_segment = CeilDiv(pieces, rows_ / segment_);
  const size_t max_pieces_down = batch_invariant && !sums_.empty() ? 1 : pieces_per_segment;
  piece_rows_ = RoundUp(CeilDiv(segment_, max_pieces_down), tile_rows_);
  pieces_down_ = CeilDiv(segment_, piece_rows_);
  piece_width_ = RoundUp(CeilDiv(width_, std::max<size_t>(pieces_per_segment / pieces_down_, 1)), tile_width_);
  pieces_across_ = CeilDiv(width_, piece_width_);
}

bool Chain::CanOverwrite(const lite::Tensor &operand, const lite::Tensor &result) const {
  std::vector<LocationIndex> reads, writes;
  for (LocationIndex index = 0; index < locations_.size(); ++index) {
    if (locations_[index].tensor == &operand) reads.push_back(index);
    if (locations_[index].tensor == &result) writes.push_back(index);
  }
  if (reads.size() != 1 || writes.size() != 1 || operand.Size() != result.Size()) return false;
  const Location &from = locations_[reads[0]], &to = locations_[writes[0]];
  const bool same_elements = from.offset == to.offset && from.row_step == to.row_step &&
                             from.column_step == to.column_step && from.row_strides < 0 && to.row_strides < 0;
  if (!same_elements) return false;
  bool has_written = false;
  for (const Instruction &instruction : instructions_) {
    const LocationIndex *used = instruction.locations;
    if (has_written && std::count(used + 1, used + 4, reads[0])) return false;
    has_written |= used[0] == writes[0];
  }
  return true;
}

bool Chain::TryDiscard(const lite::Tensor &result) {
  const auto is_result = [&](const Location &location) { return location.tensor == &result; };
  if (std::count_if(locations_.begin(), locations_.end(), is_result) != 1) return false;
  Location &location = *std::find_if(locations_.begin(), locations_.end(), is_result);
  const bool has_dense_tiles = tile_rows_ == 1 || location.row_step == tile_width_ * sizeof(float);
  if (location.column_step != sizeof(float) || !has_dense_tiles) return false;
  location.tensor = nullptr;
  location.offset = register_floats_ * sizeof(float);
  register_floats_ += RoundUp(tile_rows_ * tile_width_, kMaxLanes);
  return true;
}

bool Chain::ReadsInOrder(const lite::Tensor &operand) const {
  const bool has_ordered_pieces = segment_ == rows_ && (rows_ == 1 || pieces_across_ == 1);
  if (!has_ordered_pieces || pieces_down_ * pieces_across_ < kMinSlices) return false;
  const auto is_in_order = [&](const Location &location) {
    if (location.tensor != &operand) return true;
    const bool has_dense_rows = rows_ == 1 || (location.row_step == width_ * sizeof(float) && location.row_strides < 0);
    return location.offset == 0 && location.column_step == sizeof(float) && has_dense_rows;
  };
  return operand.Size() == rows_ * width_ * sizeof(float) && AllOf(locations_, is_in_order);
}

void Chain::RunPiece(size_t piece, float *partial_sums, Scratch &scratch) const {
  const size_t band = piece / pieces_across_;
  const size_t segment_top = band / pieces_down_ * segment_;
  const size_t top = segment_top + band % pieces_down_ * piece_rows_;
  const size_t bottom = std::min(top + piece_rows_, segment_top + segment_);
  const size_t left = piece % pieces_across_ * piece_width_;
  const size_t right = std::min(left + piece_width_, width_);
  char *const registers = reinterpret_cast<char *>(scratch.Floats(Scratch::kTile, register_floats_));
  float *const sums = partial_sums + band * BandSumFloats();
  for (const ColumnSum &sum : sums_) std::fill(sums + sum.offset + left, sums + sum.offset + right, 0.f);

  TileOperand operands[kMaxLocations];
  for (size_t row = top; row < bottom;) {
    const size_t height =
        std::min({tile_rows_, bottom - row, row_strides_.empty() ? rows_ : even_rows_ - row % even_rows_});
    for (size_t column = left; column < right; column += tile_width_) {
      const size_t width = std::min(tile_width_, right - column);
      // Find this tile in each location.
      for (size_t index = 0; index < locations_.size(); ++index) {
        const Location &location = locations_[index];
        char *data = location.is_sum ? reinterpret_cast<char *>(sums + column) : registers;
        if (location.tensor) {
          const size_t row_offset =
              location.row_strides < 0 ? row * location.row_step : row_strides_[location.row_strides].OffsetOf(row);
          data = static_cast<char *>(location.tensor->data) + column * location.column_step + row_offset;
        }
        operands[index] = {data + location.offset, location.row_step};
      }
      const char *next_tiles[kPrefetchStreams];
      for (size_t n = 0; n < kPrefetchStreams && !streams_.empty(); ++n)
        next_tiles[n] = operands[streams_[std::min(n, streams_.size() - 1)]].data + height * width * sizeof(float);
      for (const auto &[loop, locations, form, alpha, beta] : instructions_) {
        const size_t flat_length = form == Form::kFlat ? height * width : height;
        const size_t loop_rows = form == Form::kRows ? height : 1;
        const size_t loop_width = form == Form::kRows ? width : flat_length;
        loop({operands[locations[0]], operands[locations[1]], operands[locations[2]], operands[locations[3]], loop_rows,
              loop_width, alpha, beta, streams_.empty() ? nullptr : next_tiles});
      }
    }
    row += height;
  }
}

// Adds up the bands' partial sums for each row of the result.
void Chain::FinishSum(const ColumnSum &sum, const float *partial_sums, size_t bands) const {
  const size_t stride = BandSumFloats(), bands_per_segment = bands / sum.segments;
  for (size_t segment = 0; segment < sum.segments; ++segment) {
    float *__restrict total = Floats(*sum.result) + segment * width_;
    const float *__restrict partial = partial_sums + segment * bands_per_segment * stride + sum.offset;
    std::copy_n(partial, width_, total);
    for (size_t band = 1; band < bands_per_segment; ++band) {
      for (size_t column = 0; column < width_; ++column) total[column] += partial[band * stride + column];
    }
    if (sum.divisor == 1) continue;
    for (size_t column = 0; column < width_; ++column) total[column] /= sum.divisor;
  }
}

void Chain::Run(ThreadPool &pool, const Feed &feed) const {
  const size_t bands = rows_ / segment_ * pieces_down_;
  float *const partial_sums = sums_.empty() ? nullptr : pool.Workspace(bands * BandSumFloats());
  const size_t piece_floats = rows_ == 1 ? piece_width_ : piece_rows_ * width_;
  ForEachFed(pool, feed, bands * pieces_across_, piece_floats, cost_,
             [&](size_t piece, Scratch &scratch) { RunPiece(piece, partial_sums, scratch); });
  for (const ColumnSum &sum : sums_) FinishSum(sum, partial_sums, bands);
}

}  // namespace bridge
