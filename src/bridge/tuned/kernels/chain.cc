#include "tuned/kernels/chain.h"

#include <map>

namespace bridge {
namespace {

constexpr size_t kTileFloats = 1024, kVector = 16, kMostPlaces = 256, kLeastStream = 1 << 16;

}  // namespace

bool Space::Admit(const Formula &formula) {
  if (formula.size != size) {
    if (!exact || formula.size != rows() || formula.width) return false;
    return has_row_numbers = true;
  }
  size_t run = size;
  for (const Strided &view : formula.operands) run = std::gcd(run, view.axes.Inner().size);
  if (!formula.width) run = std::gcd(run, formula.result.axes.Inner().size);
  const size_t wanted = formula.width ? formula.width : std::min(run, width);
  if (width % wanted || run % wanted || (exact && wanted != width)) return false;
  if (formula.segment && formula.segment != size / wanted) {
    if (segment && segment != formula.segment) return false;
    segment = formula.segment;
  }
  width = wanted;
  exact |= formula.width != 0;
  has_row_numbers |= formula.code == Code::kRowSum || formula.code == Code::kSoftmax;
  return true;
}

Strided Space::Repeated(uint32_t id) const {
  Strided view{id, 0, {}};
  view.axes.Append({rows(), 1});
  view.axes.Append({width, 0});
  return view;
}

class Chain::Builder {
 public:
  Builder(Chain &chain, const Values &values, const Space &space, const Ids &stored)
      : chain_(chain), values_(values), space_(space), stored_(stored) {}

  void Add(const std::vector<Formula> &formulas) {
    std::map<uint32_t, const Formula *> last_reader;
    for (const Formula &formula : formulas) {
      for (const Strided &view : formula.operands) last_reader[view.id] = &formula;
    }
    for (const Formula &formula : formulas) {
      Add(formula);
      for (const Strided &view : formula.operands) {
        const auto found = results_.find(view.id);
        if (found == results_.end() || last_reader[view.id] != &formula) continue;
        Release(found->second);
        results_.erase(found);
      }
    }
  }

 private:
  using Index = unsigned short;

  bool IsBytes(uint32_t id) const { return values_[id].type != kFloat32; }

  Index Push(Place place) {
    chain_.places_.push_back(place);
    return chain_.places_.size() - 1;
  }

  Index Register(bool per_row) {
    std::vector<Index> &free = free_[per_row];
    if (!free.empty()) {
      const Index index = free.back();
      free.pop_back();
      return index;
    }
    const size_t width = per_row ? 1 : chain_.tile_width_, offset = chain_.register_floats_;
    chain_.register_floats_ += RoundUp(chain_.tile_rows_ * width, kVector);
    return Push({nullptr, offset * sizeof(float), width * sizeof(float), per_row ? 0 : sizeof(float)});
  }

  void Release(Index index) {
    const Place &place = chain_.places_[index];
    if (!place.tensor) free_[!place.column_step].push_back(index);
  }

  Index InTensor(const Strided &view, bool per_row) {
    for (const auto &[other, other_per_row, index] : tensors_) {
      if (other == view && other_per_row == per_row) return index;
    }
    const size_t bytes = IsBytes(view.id) ? 1 : sizeof(float);
    const auto parts =
        *view.axes.Split({static_cast<int>(chain_.rows_), per_row ? 1 : static_cast<int>(chain_.width_)});
    Strides rows = parts[0];
    for (Stride &axis : rows) axis.step *= bytes;
    Place place{&values_[view.id], view.offset * bytes, rows.Inner().step, parts[1].Inner().step * bytes};
    if (rows.size() > 1) {
      place.strides = chain_.strides_.size();
      chain_.strides_.push_back(rows);
      chain_.run_ = std::gcd(chain_.run_, rows.Inner().size);
    }
    chain_.cost_ += place.row_step && place.column_step ? MovingCost(space_.size) / 2 : 0;
    tensors_.push_back({view, per_row, Push(place)});
    if (!per_row && bytes > 1 && space_.size >= kLeastStream && view.axes == Strided::Whole(values_, view.id).axes)
      chain_.streams_.push_back(std::get<Index>(tensors_.back()));
    return std::get<Index>(tensors_.back());
  }

  void Emit(Code code, bool per_row, const std::vector<Index> &places, float first = 0, float second = 0) {
    Instruction instruction{nullptr, {}, per_row ? Instruction::kRowNumbers : Instruction::kFlat, first, second};
    unsigned repeated = 0;
    for (size_t position = 0; position < places.size(); ++position) {
      const Place &place = chain_.places_[instruction.places[position] = places[position]];
      if (position && !(per_row ? place.row_step : place.column_step)) repeated |= 1 << (position - 1);
      const bool flat = code < Code::kSoftmax && place.row_step == place.column_step * chain_.tile_width_;
      if (!per_row && !flat) instruction.form = Instruction::kRows;
    }
    instruction.loop = BRIDGE_WIDEST(LoopFor)(code, repeated);
    chain_.instructions_.push_back(instruction);
    chain_.cost_ += per_row ? 0 : space_.size * (IsCostly(code) ? 0.5 : 0.05);
  }

  void Add(const Formula &formula) {
    const bool per_row = formula.size != space_.size;
    const uint32_t id = formula.result.id;
    std::vector<Index> places(1), borrowed;
    for (const Strided &view : formula.operands) {
      const auto found = results_.find(view.id);
      places.push_back(found != results_.end() ? found->second : InTensor(view, per_row));
      if (found != results_.end() || !IsBytes(view.id)) continue;
      Emit(Code::kFromBytes, per_row, {borrowed.emplace_back(Register(per_row)), places.back()});
      places.back() = borrowed.back();
    }
    if (formula.code == Code::kColumnSum) {
      const size_t offset = chain_.sums_.size() * RoundUp(chain_.width_, kVector);
      chain_.sums_.push_back({&values_[id], offset, chain_.rows_ / formula.segment, formula.first});
      places[0] = Push({nullptr, offset * sizeof(float), 0, sizeof(float), -1, true});
      return Emit(formula.code, false, places);
    }
    const bool gives_row_numbers = per_row || formula.code == Code::kRowSum, stored = Contains(stored_, id);
    places[0] = stored && !IsBytes(id) ? InTensor(formula.result, gives_row_numbers) : Register(gives_row_numbers);
    Emit(formula.code, per_row, places, formula.first, formula.second);
    const Bounds bounds(formula.clamp);
    if (formula.clamp != Clamp::kNone) Emit(Code::kClamp, per_row, {places[0], places[0]}, bounds.low, bounds.high);
    if (stored && IsBytes(id)) Emit(Code::kToBytes, per_row, {InTensor(formula.result, per_row), places[0]});
    results_[id] = places[0];
    for (Index index : borrowed) Release(index);
  }

  Chain &chain_;
  const Values &values_;
  const Space &space_;
  const Ids &stored_;
  std::map<uint32_t, Index> results_;
  std::vector<std::tuple<Strided, bool, Index>> tensors_;
  std::vector<Index> free_[2];
};

Chain::Chain(const Values &values, const Space &space, const std::vector<Formula> &formulas, const Ids &stored)
    : rows_(space.rows()), width_(space.width), segment_(space.segment ? space.segment : rows_), run_(rows_) {
  tile_width_ = space.has_row_numbers || width_ < 2 * kTileFloats ? width_ : kTileFloats;
  tile_rows_ = std::clamp<size_t>(kTileFloats / tile_width_, 1, segment_);
  Builder(*this, values, space, stored).Add(formulas);
  // The cut depends on the shapes alone: it decides in which order the column sums add their numbers.
  const size_t wanted = CeilDiv(std::clamp<size_t>(cost_ / 20e3, cost_ > kSmallJob ? 2 : 1, 32), rows_ / segment_);
  piece_rows_ = RoundUp(CeilDiv(segment_, wanted), tile_rows_);
  down_ = CeilDiv(segment_, piece_rows_);
  piece_width_ = RoundUp(CeilDiv(width_, std::max<size_t>(wanted / down_, 1)), tile_width_);
  across_ = CeilDiv(width_, piece_width_);
}

void Chain::RunPiece(size_t piece, float *sums, Scratch &scratch) const {
  const size_t band = piece / across_, left = piece % across_ * piece_width_;
  const size_t start = band / down_ * segment_, top = start + band % down_ * piece_rows_;
  const size_t bottom = std::min(top + piece_rows_, start + segment_), right = std::min(left + piece_width_, width_);
  char *const registers = reinterpret_cast<char *>(scratch.Floats(Scratch::kTile, register_floats_));
  sums += band * sums_.size() * RoundUp(width_, kVector);
  for (const Sum &sum : sums_) std::fill(sums + sum.offset + left, sums + sum.offset + right, 0.f);
  Rows at[kMostPlaces];
  for (size_t row = top, height; row < bottom; row += height) {
    height = std::min({tile_rows_, bottom - row, strides_.empty() ? rows_ : run_ - row % run_});
    for (size_t column = left; column < right; column += tile_width_) {
      const size_t width = std::min(tile_width_, right - column);
      for (size_t index = 0; index < places_.size(); ++index) {
        const Place &place = places_[index];
        char *data = place.is_sum ? reinterpret_cast<char *>(sums + column) : registers;
        if (place.tensor) {
          data = static_cast<char *>(place.tensor->data) + column * place.column_step +
                 (place.strides < 0 ? row * place.row_step : strides_[place.strides].OffsetOf(row));
        }
        at[index] = {data + place.offset, place.row_step};
      }
      const char *ahead[3];
      for (size_t n = 0; n < 3 && !streams_.empty(); ++n)
        ahead[n] = at[streams_[std::min(n, streams_.size() - 1)]].data + height * width * sizeof(float);
      for (const auto &[loop, places, form, first, second] : instructions_) {
        const size_t length = form == Instruction::kRows ? width : form == Instruction::kFlat ? height * width : height;
        loop({at[places[0]], at[places[1]], at[places[2]], at[places[3]], form == Instruction::kRows ? height : 1,
              length, first, second, streams_.empty() ? nullptr : ahead});
      }
    }
  }
}

void Chain::Run(ThreadPool &pool) const {
  const size_t bands = rows_ / segment_ * down_, stride = sums_.size() * RoundUp(width_, kVector);
  float *const partial = sums_.empty() ? nullptr : pool.Shared(bands * stride);
  pool.Run(bands * across_, cost_, [&](size_t piece, Scratch &scratch) { RunPiece(piece, partial, scratch); });
  for (const Sum &sum : sums_) {
    const size_t count = bands / sum.segments;
    for (size_t segment = 0; segment < sum.segments; ++segment) {
      float *__restrict total = Floats(*sum.result) + segment * width_;
      const float *__restrict part = partial + segment * count * stride + sum.offset;
      std::copy_n(part, width_, total);
      for (size_t band = 1; band < count; ++band) {
        for (size_t column = 0; column < width_; ++column) total[column] += part[band * stride + column];
      }
      for (size_t column = 0; sum.divisor != 1 && column < width_; ++column) total[column] /= sum.divisor;
    }
  }
}

}  // namespace bridge
