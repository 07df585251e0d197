// From rows of logits to distributions and tokens, for inclusion after noise.h.
//
// One thread reads a whole row, from front to back. So its results are the same to the bit
// whatever other rows and threads there are.

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// Between a float's bits and an integer that has the floats' order, either way.
template <class Bits>
JSPEC_INLINE Bits flip_negatives(Bits bits) {
  return bits ^ (bits >> 31 & 0x7fffffff);
}

inline int32_t rank_of(float value) { return flip_negatives(load<int32_t>(&value)); }

// The sum of `term(i)` for each vector's first index. Long runs of floats would drop small terms.
template <class Term>
JSPEC_INLINE float sum_over(int64_t size, const Term& term) {
  constexpr int64_t kRun = 32 * kLanes;
  double total = 0;
  for (int64_t start = 0; start < size; start += kRun) {
    Floats sums{};
    for (int64_t i = start; i < std::min(start + kRun, size); i += kLanes) sums += term(i);
    total += sum_of(sums);
  }
  return total;
}

class LogitRow {
 public:
  LogitRow(const float* logits, int64_t size) : logits_(logits), size_(size) {}

  Normalizer normalizer() const {
    Floats peaks = splat(std::numeric_limits<float>::lowest());
    for (int64_t i = 0; i < size_; i += kLanes) peaks = max(at(i), peaks);
    const float peak = max_of(peaks);
    const float total = sum_over(size_, [&](int64_t i) { return exp(at(i) - peak); });
    return {std::isnan(total) ? kNan : peak, std::log(total)};
  }

  // The lowest token with this logit, or 0.
  int32_t find(float logit) const {
    for (int64_t i = 0; i < size_; i += kLanes) {
      if (any(at(i) == logit)) return std::find(logits_ + i, logits_ + size_, logit) - logits_;
    }
    return 0;
  }

  // Of the logits from `floor` up, where the peak has a mass of 1.
  float mass_from(float floor, float peak, float temperature) const {
    return sum_over(size_, [&](int64_t i) {
      const Floats logits = at(i);
      return logits >= floor ? exp((logits - peak) / temperature) : Floats{};
    });
  }

  // The lowest logit that the filters keep, in a sound row that isn't greedy.
  float floor(const Sampling& s, float peak) const {
    float floor = -kInfinity;
    if (s.top_k > 0 && s.top_k <= size_) floor = logits_[token_of(highest(s.top_k)[0])];
    if (s.top_p < 1) floor = std::fmax(floor, nucleus_floor(s, floor, peak));
    if (s.min_p > 0) floor = std::fmax(floor, peak + s.divisor() * std::log(s.min_p));
    return floor;
  }

  // The lowest token of those from `floor` up whose logit / temperature + noise is highest.
  int32_t perturbed_best(float floor, float peak, float temperature, const Noise& noise) const {
    // Few tokens could beat the best so far, and only their noise is worked out in full.
    int64_t token = find(peak);
    float best = peak / temperature + noise_of(noise, token);
    for (int64_t start = 0; start < size_; start += kHashes * kLanes) {
      Floats scaled[kHashes], uniform[kHashes], highest = splat(-kInfinity);
      Words ids[kHashes];
      JSPEC_UNROLL for (int n = 0; n < kHashes; ++n) {
        const Floats logits = at(start + n * kLanes);
        scaled[n] = logits >= floor ? logits / temperature : splat(-kInfinity);
        highest = max(scaled[n], highest);
        ids[n] = lane_numbers() + uint32_t(start + n * kLanes);
      }
      if (max_of(highest) + kMostNoise < best) continue;
      uniforms(noise, ids, uniform);
      JSPEC_UNROLL for (int n = 0; n < kHashes; ++n) {
        if (max_of(scaled[n] + gumbel_bound(uniform[n])) < best) continue;
        const Floats scores = scaled[n] + gumbel(uniform[n]);
        for (int lane = 0; lane < kLanes; ++lane) {
          if (scores[lane] > best || (scores[lane] == best && ids[n][lane] < token)) {
            best = scores[lane], token = ids[n][lane];
          }
        }
      }
    }
    return token;
  }

  // The `count` highest, with ties to the lowest token and NaN as `lax.top_k` ranks it.
  void top_tokens(int64_t count, float* logits, int32_t* tokens) const {
    Entry* entries = highest(count);
    std::sort_heap(entries, entries + count, std::greater<Entry>());
    for (int64_t n = 0; n < count; ++n) {
      tokens[n] = token_of(entries[n]), logits[n] = logits_[tokens[n]];
    }
  }

 private:
  using Entry = int64_t;  // a rank above an inverted token, so the better entry is the greater

  Entry entry_of(int64_t token) const {
    return rank_of(logits_[token]) * (int64_t{1} << 32) + uint32_t(~token);
  }
  static int32_t token_of(Entry entry) { return ~uint32_t(entry); }

  // A vector of logits. Past the end they are -inf.
  JSPEC_INLINE Floats at(int64_t i) const {
    if (i + kLanes <= size_) return load(logits_ + i);
    if (i >= size_) return splat(-kInfinity);
    return lane_numbers() < uint32_t(size_ - i) ? load_some(logits_ + i, size_ - i)
                                                : splat(-kInfinity);
  }

  // A heap of the `count` best, from 1 to all, with the worst of them first.
  Entry* highest(int64_t count) const {
    Entry* heap = scratch<Entry, LogitRow>(count);
    for (int64_t token = 0; token < count; ++token) heap[token] = entry_of(token);
    std::make_heap(heap, heap + count, std::greater<Entry>());
    for (int64_t i = count; i < size_; i += kLanes) {
      if (!any(flip_negatives((Ints)at(i)) > int32_t(heap[0] >> 32))) continue;
      for (int64_t token = i; token < std::min(i + kLanes, size_); ++token) {
        if (entry_of(token) < heap[0]) continue;
        std::pop_heap(heap, heap + count, std::greater<Entry>());
        heap[count - 1] = entry_of(token);
        std::push_heap(heap, heap + count, std::greater<Entry>());
      }
    }
    return heap;
  }

  // The highest logit from which the mass reaches top_p of that from `floor`, or NaN.
  float nucleus_floor(const Sampling& s, float floor, float peak) const {
    const float temperature = s.divisor(), total = mass_from(floor, peak, temperature);
    const float goal = std::max(s.top_p * total, 1.f);
    // All the tokens below this together hold at most half of the mass that is cut off.
    const float negligible = peak + temperature * std::log((total - goal) / (2 * size_));
    const float lowest = std::fmax(floor, negligible);

    float* kept = scratch<float, LogitRow>(2 * (size_ + kLanes));
    int64_t count = 0;
    for (int64_t i = 0; i < size_; i += kLanes) {
      if (!any(at(i) >= lowest)) continue;
      for (int64_t token = i; token < std::min(i + kLanes, size_); ++token) {
        kept[count] = logits_[token] + 0.f;  // -0 would rank below 0
        count += logits_[token] >= lowest;
      }
    }
    store(kept + count, splat(-kInfinity));
    float* masses = kept + count + kLanes;
    for (int64_t i = 0; i < count; i += kLanes) {
      store(masses + i, exp((load(kept + i) - peak) / temperature));
    }

    int64_t rank = std::numeric_limits<int32_t>::min();
    for (int64_t step = int64_t{1} << 31; step > 0; step /= 2) {
      const int32_t tried = rank + step;
      const float mass = sum_over(count, [&](int64_t i) {
        return flip_negatives(load<Ints>(kept + i)) >= tried ? load(masses + i) : Floats{};
      });
      if (mass >= goal) rank = tried;
    }
    const int32_t bits = flip_negatives(int32_t(rank));
    return load<float>(&bits);
  }

  const float* logits_;
  int64_t size_;
};

inline Normalizer normalize(const float* logits, int64_t size) {
  return LogitRow(logits, size).normalizer();
}

inline Softmax softmax(const float* logits, int64_t size, const Sampling& sampling) {
  const LogitRow row(logits, size);
  const Normalizer raw = row.normalizer();
  if (sampling.is_greedy()) return {raw, -kInfinity, 0, row.find(raw.peak)};
  if (!std::isfinite(raw.log_total)) return {raw, -kInfinity, kNan, -1};
  const float floor = row.floor(sampling, raw.peak);
  return {raw, floor, std::log(row.mass_from(floor, raw.peak, sampling.divisor())), -1};
}

inline Pick pick(const float* logits, int64_t size, const Sampling& sampling, const Noise& noise) {
  const LogitRow row(logits, size);
  const Normalizer raw = row.normalizer();
  if (sampling.is_greedy() || !std::isfinite(raw.log_total)) return {raw, row.find(raw.peak)};
  if (std::isinf(raw.peak / sampling.divisor())) return {{raw.peak, kNan}, 0};  // all would tie
  return {raw,
          row.perturbed_best(row.floor(sampling, raw.peak), raw.peak, sampling.divisor(), noise)};
}

inline void top_tokens(const float* logits, int64_t size, int64_t count, float* best,
                       int32_t* tokens) {
  if (count > 0) LogitRow(logits, size).top_tokens(count, best, tokens);
}
