// The updates of LoRA adapters, of which each row may have another.
//
// Rows that have one adapter share a tile, and so a reading of its factors. A row's sums are in an
// order that depends on neither its tile nor its slot.

constexpr int kAdaptedRows = 4, kRanksAtOnce = kRegisters == 32 ? 4 : 2;

template <int R>
struct LowRankTile {
  const LowRank& p;
  const int64_t* rows;
  int64_t slot = p.slots[rows[0]];
  int64_t inputs = round_up(p.inputs, kLanes);
  int64_t outputs = round_up(p.outputs, kLanes) + kLanes;      // a part's last vector may overhang
  float* x = scratch<float, LowRank>(R * (inputs + outputs));  // [R, inputs]
  float* update = x + R * inputs;  // [R, outputs], with the parts end to end
  int64_t groups = p.outputs / std::accumulate(p.shares, p.shares + p.parts, int64_t{0});

  void run() const {
    for (int r = 0; r < R; ++r) normalize_row(p.x + rows[r] * p.inputs, x + r * inputs);
    std::fill_n(update, R * outputs, 0.f);
    for (int64_t part = 0, first = 0; part < p.parts; first += groups * p.shares[part++]) {
      const int64_t rank = std::clamp<int64_t>(p.ranks[slot * p.parts + part], 0, p.rank);
      for (int64_t j = 0; j < rank; j += kRanksAtOnce) {
        const float *downs[kRanksAtOnce], *ups[kRanksAtOnce];
        for (int c = 0; c < kRanksAtOnce; ++c) {
          const int64_t own = std::min(j + c, rank - 1);
          downs[c] = p.downs + ((slot * p.parts + part) * p.rank + own) * p.inputs;
          ups[c] = p.ups + (slot * p.rank + own) * p.outputs + first;
        }
        add_ranks(downs, ups, rank - j, first, groups * p.shares[part]);
      }
    }
    for (int r = 0; r < R; ++r) {
      interleave(update + r * outputs, p.y + rows[r] * p.outputs);
      if (p.bias) add_scaled(p.y + rows[r] * p.outputs, p.bias, 1, p.outputs);
    }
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

  // Adds to `count` outputs what the first `used` of these ranks give. The loops leave a last,
  // partial vector to a step of its own, or its bounds would push their sums out of the registers.
  void add_ranks(const float* const* downs, const float* const* ups, int64_t used, int64_t first,
                 int64_t count) const {
    Floats hidden[R][kRanksAtOnce] = {}, weights[kRanksAtOnce];
    const int64_t size = p.inputs, whole_inputs = size - size % kLanes;
    for (int64_t i = 0; i < whole_inputs; i += kLanes) {
      read(downs, i, kLanes, kRanksAtOnce * size, weights);
      add_inputs(i, weights, hidden);
    }
    if (whole_inputs < size) {
      read(downs, whole_inputs, size % kLanes, 0, weights);
      add_inputs(whole_inputs, weights, hidden);
    }
    Floats factors[R][kRanksAtOnce];
    JSPEC_UNROLL for (int r = 0; r < R; ++r) {
      JSPEC_UNROLL for (int c = 0; c < kRanksAtOnce; ++c) {
        factors[r][c] = splat(c < used ? sum_of(hidden[r][c]) : 0.f);
      }
    }
    float* const totals = update + first;
    const int64_t stride = outputs, ahead = kRanksAtOnce * p.outputs,
                  whole = count - count % kLanes;
    for (int64_t i = 0; i < whole; i += kLanes) {
      read(ups, i, kLanes, ahead, weights);
      add_outputs(totals + i, stride, weights, factors);
    }
    if (whole < count) {
      read(ups, whole, count % kLanes, 0, weights);
      add_outputs(totals + whole, stride, weights, factors);
    }
  }

  // Also fetches what lies `ahead`, which is the next ranks'.
  static JSPEC_INLINE void read(const float* const* from, int64_t i, int64_t count, int64_t ahead,
                                Floats (&weights)[kRanksAtOnce]) {
    JSPEC_UNROLL for (int c = 0; c < kRanksAtOnce; ++c) {
      __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(from[c] + i) + 4 * ahead), 0, 2);
      weights[c] = load_some(from[c] + i, count);
    }
  }

  JSPEC_INLINE void add_inputs(int64_t i, const Floats (&weights)[kRanksAtOnce],
                               Floats (&hidden)[R][kRanksAtOnce]) const {
    JSPEC_UNROLL for (int r = 0; r < R; ++r) {
      const Floats values = load(x + r * inputs + i);
      JSPEC_UNROLL for (int c = 0; c < kRanksAtOnce; ++c) hidden[r][c] =
          fma(weights[c], values, hidden[r][c]);
    }
  }

  static JSPEC_INLINE void add_outputs(float* totals, int64_t stride,
                                       const Floats (&weights)[kRanksAtOnce],
                                       const Floats (&factors)[R][kRanksAtOnce]) {
    JSPEC_UNROLL for (int r = 0; r < R; ++r) {
      Floats total = load(totals + r * stride);
      JSPEC_UNROLL for (int c = 0; c < kRanksAtOnce; ++c) total =
          fma(weights[c], factors[r][c], total);
      store(totals + r * stride, total);
    }
  }

  // From the parts end to end into the matrix's order.
  void interleave(const float* from, float* to) const {
    if (p.outputs == 2 * groups && p.parts == 2) {  // as gate and up alternate
      for (int64_t g = 0; g < groups; g += kLanes) {
        const Floats even = load(from + g), odd = load(from + groups + g);
        const int64_t left = 2 * (groups - g);
        store_some(to + 2 * g, shuffle<Interleaved<0>>(even, odd), left);
        if (left <= kLanes) break;
        store_some(to + 2 * g + kLanes, shuffle<Interleaved<kLanes / 2>>(even, odd), left - kLanes);
      }
      return;
    }
    for (int64_t part = 0; part < p.parts; to += p.shares[part++]) {
      for (int64_t g = 0; g < groups; ++g, from += p.shares[part]) {
        std::copy_n(from, p.shares[part], to + g * (p.outputs / groups));
      }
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
