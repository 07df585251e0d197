// Attention over a cache and a tree, for inclusion after vectors.h.
//
// A query takes its keys in the order of their positions, and never touches a hidden value. So its
// result is the same to the bit whether those keys are in the cache or in the tree.

constexpr int kTileColumns = kRegisters / 8, kTileRows = kRegisters == 32 ? 6 : 4;
constexpr int64_t kKeyBlock = kTileColumns * kLanes;
constexpr int64_t kValueBlock = 64;
constexpr int64_t kMostQueries = 48;  // that share one reading of the cache
constexpr float kHidden = -std::numeric_limits<float>::infinity();

// Floats in rows that are `stride` apart.
template <class T>
struct Rows {
  T* data;
  int64_t stride;

  T* operator[](int64_t row) const { return data + row * stride; }
  Rows from(int64_t row, int64_t column) const { return {(*this)[row] + column, stride}; }
  operator Rows<const T>() const { return {data, stride}; }
};

// c += a @ b, for `rows` rows, which is at most R, and C vectors of columns.
template <int C, int R = kTileRows>
void add_dense_tile(int64_t rows, int64_t depth, Rows<const float> a, Rows<const float> b,
                    Rows<float> c) {
  if constexpr (R > 1) {
    if (rows < R) return add_dense_tile<C, R - 1>(rows, depth, a, b, c);
  }
  Floats sums[R][C];
  JSPEC_UNROLL for (int r = 0; r < R; ++r) {
    JSPEC_UNROLL for (int n = 0; n < C; ++n) sums[r][n] = load(c[r] + n * kLanes);
  }
  for (int64_t k = 0; k < depth; ++k) {
    Floats right[C];
    JSPEC_UNROLL for (int n = 0; n < C; ++n) right[n] = load(b[k] + n * kLanes);
    JSPEC_UNROLL for (int r = 0; r < R; ++r) {
      const Floats left = splat(a[r][k]);
      JSPEC_UNROLL for (int n = 0; n < C; ++n) sums[r][n] = fma(left, right[n], sums[r][n]);
    }
  }
  JSPEC_UNROLL for (int r = 0; r < R; ++r) {
    JSPEC_UNROLL for (int n = 0; n < C; ++n) store(c[r] + n * kLanes, sums[r][n]);
  }
}

// c += a @ b. The rows of c must have room for whole vectors.
inline void add_dense(int64_t rows, int64_t depth, int64_t columns, Rows<const float> a,
                      Rows<const float> b, Rows<float> c) {
  int64_t column = 0;
  for (; column + kTileColumns * kLanes <= columns; column += kTileColumns * kLanes) {
    for (int64_t row = 0; row < rows; row += kTileRows) {
      add_dense_tile<kTileColumns>(rows - row, depth, a.from(row, 0), b.from(0, column),
                                   c.from(row, column));
    }
  }
  for (; column < columns; column += kLanes) {
    for (int64_t row = 0; row < rows; ++row) {
      Floats sums = load(c[row] + column);
      for (int64_t k = 0; k < depth; ++k) {
        sums = fma(splat(a[row][k]), load_some(b[k] + column, columns - column), sums);
      }
      store(c[row] + column, sums);
    }
  }
}

inline void prefetch_rows(const float* rows, int64_t floats) {
  for (int64_t i = 0; i < floats; i += 16) __builtin_prefetch(rows + i);
}

// Some queries of one row and key head. Query q is head q % G of token q / G.
class QueryBlock {
 public:
  QueryBlock(const Attention& a, int64_t row, int64_t head, int64_t first, int64_t count)
      : a_(a), row_(row), head_(head), first_(first), count_(count) {
    const int64_t lane = row * a.kv_heads + head;
    keys_ = {a.keys + lane * a.new_keys * a.size, a.size};
    values_ = {a.values + lane * a.new_keys * a.size, a.size};
    cached_keys_ = {a.cached_keys + lane * a.capacity * a.size, a.size};
    cached_values_ = {a.cached_values + lane * a.capacity * a.size, a.size};

    length_ = std::clamp<int64_t>(a.lengths[row], 0, a.capacity);
    origin_ = length_;
    for (int64_t q = 0; q < count; ++q) {
      origin_ = std::min(origin_, first_slot(q));
      shared_ = std::max(shared_, first_slot(q));
      for (int64_t n = earlier_; n < std::min(a.earlier, a.capacity - length_); ++n) {
        if (visible(q)[n]) earlier_ = n + 1;
      }
    }
    origin_ -= origin_ % kLanes;

    const int64_t width = round_up(a.size, kLanes);
    const int64_t columns = round_up(length_ + earlier_ - origin_ + a.new_keys, kLanes) + kKeyBlock;
    queries_ = {scratch<float, QueryBlock>(count * (2 * width + columns) + width * kKeyBlock),
                width};
    outputs_ = {queries_[count], width};
    scores_ = {outputs_[count], columns};
    transposed_ = {scores_[count], kKeyBlock};
  }

  void attend() {
    for (int64_t q = 0; q < count_; ++q) {
      std::memcpy(queries_[q], a_.queries + place(q), a_.size * sizeof(float));
      std::fill_n(outputs_[q], outputs_.stride, 0.f);
    }
    score(cached_keys_.from(origin_, 0), length_ + earlier_ - origin_, 0);
    score(keys_, a_.new_keys, length_ + earlier_ - origin_);

    float totals[kMostQueries];
    for (int64_t q = 0; q < count_; ++q) {
      totals[q] = weigh(q);
      mix(q, 1, first_slot(q), shared_ - first_slot(q), cached_values_[first_slot(q)]);
    }
    for (int64_t slot = shared_; slot < length_; slot += kValueBlock) {
      const int64_t size = std::min(kValueBlock, length_ - slot);
      mix(0, count_, slot, size, cached_values_[slot]);
    }
    for (int64_t q = 0; q < count_; ++q) {
      int64_t position = length_;
      position = mix_visible(q, position, visible(q), earlier_, cached_values_.from(length_, 0));
      mix_visible(q, position, visible(q) + a_.earlier, a_.new_keys, values_);
      for (int64_t i = 0; i < a_.size; i += kLanes) {
        const Floats mean = load(outputs_[q] + i) / (totals[q] == 0 ? 1 : totals[q]);
        store_some(a_.output + place(q) + i, mean, a_.size - i);
      }
    }
  }

 private:
  int64_t token(int64_t q) const { return row_ * a_.tokens + (first_ + q) / a_.group; }
  int64_t place(int64_t q) const {
    return ((token(q) * a_.kv_heads + head_) * a_.group + (first_ + q) % a_.group) * a_.size;
  }
  int64_t first_slot(int64_t q) const {
    return std::clamp<int64_t>(a_.first_slots[token(q)], 0, length_);
  }
  const bool* visible(int64_t q) const {
    return a_.visible + token(q) * (a_.earlier + a_.new_keys);
  }

  // Writes the products with `count` keys to the scores, from `column` on.
  void score(Rows<const float> keys, int64_t count, int64_t column) {
    for (int64_t start = 0; start < count; start += kKeyBlock) {
      for (int64_t key = start; key < start + kKeyBlock; key += kLanes) {
        if (key + 3 * kLanes <= count) prefetch_rows(keys[key + 2 * kLanes], kLanes * a_.size);
        for (int64_t i = 0; i < a_.size; i += kLanes) {
          Floats square[kLanes];
          if (key + kLanes <= count && i + kLanes <= a_.size) {
            JSPEC_UNROLL for (int n = 0; n < kLanes; ++n) square[n] = load(keys[key + n] + i);
          } else {
            for (int n = 0; n < kLanes; ++n) {
              square[n] = key + n < count ? load_some(keys[key + n] + i, a_.size - i) : Floats{};
            }
          }
          transpose(square);
          JSPEC_UNROLL for (int n = 0; n < kLanes; ++n) {
            store(transposed_[i + n] + key - start, square[n]);
          }
        }
      }
      const Rows<float> block = scores_.from(0, column + start);
      for (int64_t q = 0; q < count_; ++q) std::fill_n(block[q], kKeyBlock, 0.f);
      add_dense(count_, a_.size, kKeyBlock, queries_, transposed_, block);
    }
  }

  // Closes up the scores that a query sees, makes them weights, and returns their sum.
  float weigh(int64_t q) {
    float* scores = scores_[q];
    const float* after_prefix = scores + length_ - origin_;
    const bool* sees = visible(q);
    const int64_t begin = first_slot(q) - origin_;
    int64_t end = length_ - origin_;
    for (int64_t n = 0; n < earlier_ + a_.new_keys; ++n) {
      scores[end] = after_prefix[n];
      end += sees[n < earlier_ ? n : n - earlier_ + a_.earlier];
    }

    const int64_t aligned = begin - begin % kLanes;
    for (int64_t i = aligned; i < end; i += kLanes) {
      const Floats products = load(scores + i);
      store(scores + i,
            a_.cap > 0 ? a_.cap * tanh(products * (a_.scale / a_.cap)) : products * a_.scale);
    }
    std::fill(scores + aligned, scores + begin, kHidden);
    std::fill(scores + end, scores + round_up(end, kLanes), kHidden);

    Floats peaks = splat(std::numeric_limits<float>::lowest()), sums{};
    for (int64_t i = aligned; i < end; i += kLanes) peaks = max(load(scores + i), peaks);
    const float peak = max_of(peaks);
    for (int64_t i = aligned; i < end; i += kLanes) {
      const Floats weights = exp(load(scores + i) - peak);
      store(scores + i, weights);
      sums += weights;
    }
    return sum_of(sums);
  }

  // Adds `size` values, which are at consecutive positions, to the outputs of `count` queries.
  void mix(int64_t q, int64_t count, int64_t position, int64_t size, const float* values) {
    if (size == 0) return;
    add_dense(count, size, a_.size, scores_.from(q, position - origin_), {values, a_.size},
              outputs_.from(q, 0));
  }

  // Adds each run of values that the query sees. Returns the position after them.
  int64_t mix_visible(int64_t q, int64_t position, const bool* sees, int64_t count,
                      Rows<const float> values) {
    for (int64_t begin = 0; begin < count; ++begin) {
      const int64_t size = std::find(sees + begin, sees + count, false) - (sees + begin);
      mix(q, 1, position, size, values[begin]);
      position += size, begin += size;
    }
    return position;
  }

  const Attention& a_;
  const int64_t row_, head_, first_, count_;
  int64_t length_;       // of the prefix
  int64_t origin_;       // the slot of the first score
  int64_t shared_ = 0;   // the slot from which all queries see the prefix
  int64_t earlier_ = 0;  // the slots after the prefix that any may see
  Rows<const float> keys_, values_, cached_keys_, cached_values_;
  Rows<float> queries_, outputs_, scores_, transposed_;
};

inline void attend(const Attention& a, const Threads& threads) {
  const int64_t queries = a.tokens * a.group, heads = a.batch * a.kv_heads;
  if (queries == 0 || heads == 0) return;
  int64_t keys = a.batch * a.new_keys;
  for (int64_t row = 0; row < a.batch; ++row) {
    keys += std::clamp<int64_t>(a.lengths[row], 0, a.capacity);
  }
  const int64_t work = 2 * (queries + 8) * keys * a.kv_heads * a.size;
  // With few heads, their queries are split until each thread has an equal part.
  const int64_t even = threads.worth(work) / std::gcd(heads, threads.worth(work));
  const int64_t wanted = heads < 4 * threads.worth(work) ? std::min(even, ceil_div(queries, 4)) : 1;
  const int64_t parts = std::max(ceil_div(queries, kMostQueries), wanted);
  threads.for_each(heads * parts, work, [&](int64_t task) {
    const int64_t head = task / parts, part = task % parts, first = queries * part / parts;
    const int64_t count = queries * (part + 1) / parts - first;
    QueryBlock(a, head / a.kv_heads, head % a.kv_heads, first, count).attend();
  });
}
