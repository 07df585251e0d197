// Products with matrices in panels, for inclusion after vectors.h.
//
// A lane holds one output, and adds its terms in the order of the inputs. So a row's result is the
// same to the bit whatever other rows there are, and however the work is tiled or shared out.

constexpr int64_t kBlock = 256;    // inputs; a panel's part for them stays in the L1 cache
constexpr int64_t kMostRows = 96;  // that share one reading of the matrix
constexpr int64_t kWordsAhead = 64 * kPanel;

// Where a tile finds the scales and zeros of its outputs.
struct GroupCursor {
  const Groups* all;
  int64_t place, inputs_left;  // in this group

  JSPEC_INLINE Floats scale(int64_t column) const {
    if (!all->scales) return load(all->wide_scales + place + column);
    return (Floats)(load_shorts(all->scales + place + column) << 16);
  }
  JSPEC_INLINE Floats zero(int64_t column) const {
    return all->zeros ? (Floats)(load_shorts(all->zeros + place + column) << 16) : Floats{};
  }
  // By kGroup inputs.
  JSPEC_INLINE void advance() {
    if (all->scales)
      __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(all->scales + place) + 1024));
    if ((inputs_left -= kGroup) == 0) place += kPanel, inputs_left = all->size;
  }
};

// Where a tile finds its weights.
struct Cursor {
  const uint32_t* words;
  const uint32_t* lower_words;
  GroupCursor groups;
  // The tiles of a block fetch a later one between them, so that memory is never idle.
  uintptr_t ahead, stride;

  JSPEC_INLINE void prefetch(uintptr_t offset = 0) const {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + offset));
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + offset + stride));
  }
  JSPEC_INLINE void next_word() { words += kPanel, ahead += 2 * stride; }
};

// A format has: kPerWord weights in a word; `Inputs`, a block of one row as `prepare` leaves it;
// and `add`, which multiplies `size` inputs of R rows by C vectors of outputs.

// Adds a block's products for `rows` rows, which is at most R, to `totals`.
template <class Weights, int C, int R = Weights::kRows>
void add_tile(int64_t rows, const Cursor& at, const typename Weights::Inputs* inputs, int64_t size,
              float* totals) {
  if constexpr (R > 1) {
    if (rows < R) return add_tile<Weights, C, R - 1>(rows, at, inputs, size, totals);
  }
  Floats sums[R][C];
  JSPEC_UNROLL for (int r = 0; r < R; ++r) {
    JSPEC_UNROLL for (int c = 0; c < C; ++c) sums[r][c] = load(totals + r * kPanel + c * kLanes);
  }
  Weights::add(sums, at, inputs, size);
  JSPEC_UNROLL for (int r = 0; r < R; ++r) {
    JSPEC_UNROLL for (int c = 0; c < C; ++c) store(totals + r * kPanel + c * kLanes, sums[r][c]);
  }
}

inline void add_scaled(float* totals, const float* values, float factor, int64_t size) {
  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats added = load_some(values + i, size - i);
    store_some(totals + i, fma(added, splat(factor), load_some(totals + i, size - i)), size - i);
  }
}

inline Floats activate(Gate gate, Floats x) {
  constexpr float kSlope = 1.5957691216f;  // 2 sqrt(2 / pi)
  return x * sigmoid(gate == Gate::kSilu ? x : kSlope * (x + 0.044715f * x * x * x));
}

// Writes a row's part of the result, from its `totals` for the outputs from `first` on.
inline void finish(const Product& p, int64_t row, int64_t first, const float* totals) {
  const int64_t pair = p.gate == Gate::kNone ? 1 : 2, width = p.outputs / pair;
  for (int64_t i = 0; i < kPanel && first + i < p.outputs; i += pair * kLanes) {
    Floats sums[2] = {};
    for (int64_t n = 0, at = i; n < pair && first + at < p.outputs; ++n, at += kLanes) {
      sums[n] = load(totals + at);
      if (p.bias)
        sums[n] += load_some(p.bias + row * p.bias_stride + first + at, p.outputs - first - at);
    }
    Floats y = sums[0];
    if (p.gate != Gate::kNone) {
      y = activate(p.gate, shuffle<EverySecond<0>>(sums[0], sums[1])) *
          shuffle<EverySecond<1>>(sums[0], sums[1]);
    }
    y *= p.scale;
    const int64_t column = (first + i) >> (pair - 1), place = row * width + column;
    if (p.residual) y += load_some(p.residual + place, width - column);
    store_some(p.y + place, y, width - column);
  }
}

// Some of a product's rows, as tasks for threads.
template <class Weights>
struct RowBlock {
  const Product& p;
  int64_t first_row, rows;
  typename Weights::Inputs* inputs;  // [blocks, rows]

  void prepare(int64_t row) const {
    const float* x = p.x + (first_row + row) * p.inputs;
    const float factor = p.norm.weight ? inverse_rms(x, p.inputs, p.norm.epsilon) : 1;
    for (int64_t start = 0; start < p.inputs; start += kBlock) {
      const int64_t left = p.inputs - start, size = std::min(kBlock, round_up(left, kGroup));
      alignas(64) float block[kBlock];
      for (int64_t i = 0; i < size; i += kLanes) {
        Floats values{};
        if (i < left) values = load_some(x + start + i, left - i);
        if (i < left && p.norm.weight) {
          const Floats weights = load_some(p.norm.weight + start + i, left - i) + p.norm.offset;
          values = values * factor * weights;
        }
        store(block + i, p.in_bfloat16 ? round_to_bfloat16(values) : values);
      }
      Weights::prepare(block, size, inputs[start / kBlock * rows + row]);
    }
  }

  void multiply(int64_t panel) const {
    constexpr int kColumns = Weights::kColumns, kWidth = kColumns * kLanes;
    const int64_t padded = round_up(p.inputs, kGroup), tiles = ceil_div(rows, Weights::kRows);
    // Each word of weights is two cache lines, whose fetching all the tiles of a block share.
    const uintptr_t stride = ceil_div(64, tiles * kPanel / kWidth);
    alignas(64) float totals[kMostRows * kPanel];
    std::memset(totals, 0, rows * kPanel * sizeof(float));
    const int shift = p.gate != Gate::kNone;
    for (int64_t row = first_row; row < first_row + rows; ++row) {  // for `finish`
      const int64_t place = (row * p.outputs + panel * kPanel) >> shift;
      __builtin_prefetch(p.y + place, 1);
      if (!shift) __builtin_prefetch(p.y + place + kPanel / 2, 1);
    }

    for (int64_t start = 0; start < padded; start += kBlock) {
      const int64_t size = std::min(kBlock, padded - start), weights = panel * padded + start;
      const int64_t word = weights / Weights::kPerWord * kPanel;
      const int64_t block_words = size / Weights::kPerWord * kPanel;
      const int64_t lead = stride == 64 ? kWordsAhead : std::max(block_words, kWordsAhead);
      uintptr_t ahead = uintptr_t(p.words + word) + lead * sizeof(uint32_t);
      GroupCursor groups{&p.groups, 0, 0};
      if constexpr (Weights::kPerWord > 2) {
        groups.place = (panel * p.groups.count + start / p.groups.size) * kPanel;
        groups.inputs_left = p.groups.size - start % p.groups.size;
      }
      for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
        const int64_t count = tiles == 1 ? rows : ceil_div(rows - row, tiles - tile);
        for (int64_t column = 0; column < kPanel; column += kWidth) {
          const Cursor at{p.words + word + column,
                          (p.lower_words ? p.lower_words : p.words) + word + column,
                          {groups.all, groups.place + column, groups.inputs_left},
                          ahead,
                          stride};
          add_tile<Weights, kColumns>(count, at, inputs + start / kBlock * rows + row, size,
                                      totals + row * kPanel + column);
          ahead += 2 * stride * block_words / kPanel;
        }
        row += count;
      }
    }
    for (int64_t row = 0; row < rows; ++row) {
      finish(p, first_row + row, panel * kPanel, totals + row * kPanel);
    }
  }
};

template <class Weights>
void multiply(const Product& p, const Threads& threads) {
  constexpr int64_t kReadingCost = 8;  // of a weight, in multiplications
  for (int64_t first = 0, parts = ceil_div(p.rows, kMostRows); parts > 0; --parts) {
    const int64_t rows = ceil_div(p.rows - first, parts);
    auto* inputs = scratch<typename Weights::Inputs>(ceil_div(p.inputs, kBlock) * rows);
    const RowBlock<Weights> block{p, first, rows, inputs};
    threads.for_each(rows, 4 * rows * p.inputs, [&](int64_t row) { block.prepare(row); });
    threads.for_each(ceil_div(p.outputs, kPanel), (rows + kReadingCost) * p.inputs * p.outputs,
                     [&](int64_t panel) { block.multiply(panel); });
    first += rows;
  }
}
