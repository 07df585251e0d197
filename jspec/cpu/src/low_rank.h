// The updates of LoRA adapters, of which each row may have another.
//
// Rows that have one adapter share a tile, and so a reading of its factors. A row's sums are in an
// order that depends on neither its tile nor its slot.

constexpr int kAdaptedRows = 4, kAdaptedColumns = kRegisters == 32 ? 4 : 2;

template <int R>
struct LowRankTile {
  const LowRank& p;
  const int64_t* rows;
  int64_t slot = p.slots[rows[0]];
  int64_t inputs = round_up(p.inputs, kLanes), ranks = round_up(p.rank, kAdaptedColumns);
  int64_t outputs = round_up(p.outputs, kAdaptedColumns* kLanes);
  float* x = scratch<float, LowRank>(R * (inputs + outputs + ranks));  // [R, inputs]
  float* update = x + R * inputs;                                      // [R, outputs]
  float* hidden = update + R * outputs;                                // [R, ranks]

  void run() const {
    for (int r = 0; r < R; ++r) normalize_row(p.x + rows[r] * p.inputs, x + r * inputs);
    const int64_t group = std::accumulate(p.shares, p.shares + p.parts, int64_t{0});
    const int64_t groups = p.outputs / group;
    for (int64_t part = 0, first = 0; part < p.parts; first += p.shares[part++]) {
      const int64_t rank = std::clamp<int64_t>(p.ranks[slot * p.parts + part], 0, p.rank);
      const int64_t share = p.shares[part];
      project_down(p.downs + (slot * p.parts + part) * p.rank * p.inputs, rank);
      project_up(p.ups + slot * p.rank * p.outputs + first * groups, rank, share * groups);
      for (int r = 0; r < R; ++r) {
        const float* from = update + r * outputs;
        float* to = p.y + rows[r] * p.outputs + first;
        for (int64_t g = 0; g < groups; ++g, from += share, to += group) {
          share == 1 ? void(*to = *from) : void(std::copy_n(from, share, to));
        }
      }
    }
    for (int r = 0; p.bias && r < R; ++r) add_bias(p.y + rows[r] * p.outputs);
  }

  void normalize_row(const float* from, float* to) const {
    const float factor = p.norm.weight ? inverse_rms(from, p.inputs, p.norm.epsilon) : 1;
    for (int64_t i = 0; i < p.inputs; i += kLanes) {
      Floats values = load_some(from + i, p.inputs - i);
      if (p.norm.weight) {
        values = values * factor * (load_some(p.norm.weight + i, p.inputs - i) + p.norm.offset);
      }
      store(to + i, values);
    }
  }

  void project_down(const float* down, int64_t rank) const {
    for (int64_t j = 0; j < rank; j += kAdaptedColumns) {
      Floats sums[R][kAdaptedColumns] = {};
      for (int64_t i = 0; i < p.inputs; i += kLanes) {
        JSPEC_UNROLL for (int c = 0; c < kAdaptedColumns; ++c) {
          const float* at = down + std::min(j + c, rank - 1) * p.inputs + i;
          __builtin_prefetch(at + kAdaptedColumns * p.inputs);
          const Floats weights = load_some(at, p.inputs - i);
          JSPEC_UNROLL for (int r = 0; r < R; ++r) {
            sums[r][c] = fma(weights, load(x + r * inputs + i), sums[r][c]);
          }
        }
      }
      JSPEC_UNROLL for (int r = 0; r < R; ++r) {
        JSPEC_UNROLL for (int c = 0; c < kAdaptedColumns; ++c) {
          hidden[r * ranks + j + c] = sum_of(sums[r][c]);
        }
      }
    }
  }

  void project_up(const float* up, int64_t rank, int64_t count) const {
    for (int64_t first = 0; first < count; first += kAdaptedColumns * kLanes) {
      Floats sums[R][kAdaptedColumns] = {};
      for (int64_t j = 0; j < rank; ++j) {
        JSPEC_UNROLL for (int c = 0; c < kAdaptedColumns; ++c) {
          const int64_t column = first + c * kLanes;
          __builtin_prefetch(up + j * p.outputs + column + 2 * kAdaptedColumns * kLanes);
          const Floats weights = load_some(up + j * p.outputs + column, count - column);
          JSPEC_UNROLL for (int r = 0; r < R; ++r) {
            sums[r][c] = fma(weights, splat(hidden[r * ranks + j]), sums[r][c]);
          }
        }
      }
      JSPEC_UNROLL for (int r = 0; r < R; ++r) {
        JSPEC_UNROLL for (int c = 0; c < kAdaptedColumns; ++c) {
          store(update + r * outputs + first + c * kLanes, sums[r][c]);
        }
      }
    }
  }

  void add_bias(float* y) const {
    for (int64_t i = 0, left = p.outputs; left > 0; i += kLanes, left -= kLanes) {
      store_some(y + i, load_some(y + i, left) + load_some(p.bias + i, left), left);
    }
  }
};

template <int R = kAdaptedRows>
void run_low_rank_tile(const LowRank& p, const int64_t* rows, int64_t count) {
  if constexpr (R > 1) {
    if (count < R) return run_low_rank_tile<R - 1>(p, rows, count);
  }
  LowRankTile<R>{p, rows}.run();
}

inline void add_low_rank(const LowRank& p, const Threads& threads) {
  std::vector<int64_t> rows, starts;
  for (int64_t row = 0; row < p.rows; ++row) {
    const int64_t slot = p.slots[row];
    const auto is_adapted = [&] {
      return *std::max_element(p.ranks + slot * p.parts, p.ranks + (slot + 1) * p.parts) > 0;
    };
    if (slot >= 0 && slot < p.slot_count && is_adapted()) {
      rows.push_back(row);
    } else if (p.bias) {
      std::copy_n(p.bias, p.outputs, p.y + row * p.outputs);
    } else {
      std::fill_n(p.y + row * p.outputs, p.outputs, 0.f);
    }
  }
  std::sort(rows.begin(), rows.end(),
            [&](int64_t a, int64_t b) { return p.slots[a] < p.slots[b]; });
  const int64_t count = rows.size();
  for (int64_t i = 0; i < count; ++i) {
    const bool is_new = i == 0 || p.slots[rows[i]] != p.slots[rows[i - 1]];
    if (is_new || i - starts.back() == kAdaptedRows) starts.push_back(i);
  }
  const int64_t tiles = starts.size(), kReadingCost = 16;  // of a factor, in multiplications
  starts.push_back(count);
  const int64_t work = (count + kReadingCost * tiles) * p.rank * (p.parts * p.inputs + p.outputs);
  threads.for_each(tiles, work, [&](int64_t tile) {
    run_low_rank_tile(p, rows.data() + starts[tile], starts[tile + 1] - starts[tile]);
  });
}
