// Attention over a cache and a tree, for inclusion after vectors.h.
//
// A query takes its keys in the order of their positions, and never touches a hidden value. So its
// result is the same to the bit whether those keys are in the cache or in the tree, and whichever
// other rows share its pages.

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

// Some queries of one key head, from rows that may share pages. Those that do read them together.
class QueryBlock {
 public:
  // Query i is head i % G of the token of `sights[i / G]`.
  QueryBlock(const Attention& a, const Sight* const* sights, int64_t head, int64_t first,
             int64_t count)
      : a_(a), head_(head), count_(count), origin_(a.table.capacity()) {
    int64_t most_later = 0;
    for (int64_t q = 0; q < count; ++q) {
      const Sight& sight = *sights[(first + q) / a.group];
      const int64_t own_head = head * a.group + (first + q) % a.group;
      each_[q] = {sight, (sight.token * a.kv_heads * a.group + own_head) * a.size};
      origin_ = std::min(origin_, sight.first_slot);
      end_ = std::max(end_, sight.end_slot);
      most_later = std::max(most_later, sight.later_count);
    }
    origin_ -= origin_ % kLanes;

    const int64_t width = round_up(a.size, kLanes);
    const int64_t columns =
        round_up(end_ - origin_ + std::max(a.new_keys, most_later), kLanes) + kKeyBlock;
    const int64_t floats = count * (2 * width + columns) + width * kKeyBlock + most_later;
    queries_ = {scratch<float, QueryBlock>(floats), width};
    outputs_ = {queries_[count], width};
    scores_ = {outputs_[count], columns};
    transposed_ = {scores_[count], kKeyBlock};
    later_scores_ = transposed_[width];
  }

  void attend() {
    for (int64_t q = 0; q < count_; ++q) {
      std::memcpy(queries_[q], a_.queries + each_[q].place, a_.size * sizeof(float));
      std::fill_n(outputs_[q], outputs_.stride, 0.f);
    }
    for_each_page([&](int64_t q, int64_t count, int64_t begin, int64_t end) {
      int64_t first = end, last = begin;
      for (const Query* query = each_ + q; query < each_ + q + count; ++query) {
        first = std::min(first, query->first_slot), last = std::max(last, query->end_slot);
      }
      first = std::max(first, begin), last = std::min(last, end);
      if (first < last) score(q, count, cached(a_.cached_keys, q, first), last - first, first);
    });
    const auto of_one_row = [](const Query& query) { return query.row; };
    for_each_run(0, count_, of_one_row, [&](int64_t q, int64_t count) {
      score(q, count, fresh(a_.keys, q), a_.new_keys, end_);
    });

    float totals[kMostQueries];
    for (int64_t q = 0; q < count_; ++q) totals[q] = weigh(q);
    for_each_page([&](int64_t q, int64_t count, int64_t begin, int64_t end) {
      const auto span = [&](const Query& query) {
        return std::pair(std::max(query.begin, begin), std::min(query.length, end));
      };
      for_each_run(q, count, span, [&](int64_t q, int64_t count) {
        const auto [first, last] = span(each_[q]);
        for (int64_t slot = first; slot < last; slot += kValueBlock) {
          mix(q, count, slot, std::min(kValueBlock, last - slot),
              cached(a_.cached_values, q, slot));
        }
      });
    });
    const auto of_one_token = [](const Query& query) { return query.token; };
    for_each_run(0, count_, of_one_token, [&](int64_t q, int64_t count) { mix_later(q, count); });
    for (int64_t q = 0; q < count_; ++q) {
      for (int64_t i = 0; i < a_.size; i += kLanes) {
        const Floats mean = load(outputs_[q] + i) / (totals[q] == 0 ? 1 : totals[q]);
        store_some(a_.output + each_[q].place + i, mean, a_.size - i);
      }
    }
  }

 private:
  struct Query : Sight {
    int64_t place;
  };

  Rows<const float> cached(const float* cache, int64_t q, int64_t slot) const {
    return {cache + a_.table.place(each_[q].row, slot, head_, a_.kv_heads) * a_.size, a_.size};
  }
  Rows<const float> fresh(const float* of_tree, int64_t q) const {
    return {of_tree + (each_[q].row * a_.kv_heads + head_) * a_.new_keys * a_.size, a_.size};
  }

  // Calls `visit(q, count)` for each run of queries that have the same `name`.
  template <class Name, class Visit>
  void for_each_run(int64_t first, int64_t count, const Name& name, const Visit& visit) {
    for (int64_t q = first, next; q < first + count; q = next) {
      const auto own = name(each_[q]);
      for (next = q + 1; next < first + count && name(each_[next]) == own;) ++next;
      visit(q, next - q);
    }
  }

  // Calls `visit(q, count, begin, end)` for each page's slots and its queries, in slot order.
  template <class Visit>
  void for_each_page(const Visit& visit) {
    const int64_t size = a_.table.page_size;
    for (int64_t begin = origin_, end; begin < end_; begin = end) {
      const int64_t column = begin / size;
      end = (column + 1) * size;
      const auto page = [&](const Query& query) {
        return query.first_slot < end && begin < query.end_slot ? a_.table[query.row][column] : -1;
      };
      for_each_run(0, count_, page, [&](int64_t q, int64_t count) {
        if (page(each_[q]) >= 0) visit(q, count, begin, end);
      });
    }
  }

  // Writes the products of some queries with `count` keys to their scores, from `slot` on.
  void score(int64_t first, int64_t queries, Rows<const float> keys, int64_t count, int64_t slot) {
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
      const Rows<float> block = scores_.from(first, slot - origin_ + start);
      for (int64_t q = 0; q < queries; ++q) std::fill_n(block[q], kKeyBlock, 0.f);
      add_dense(queries, a_.size, kKeyBlock, queries_.from(first, 0), transposed_, block);
    }
  }

  // Closes up the scores that a query sees, makes them weights, and returns their sum.
  float weigh(int64_t q) {
    float* scores = scores_[q];
    const Query& query = each_[q];
    for (int64_t n = 0; n < query.later_count; ++n) {
      const int64_t slot = query.later[n];
      later_scores_[n] = scores[(slot < 0 ? end_ + ~slot : slot) - origin_];
    }
    std::copy_n(later_scores_, query.later_count, scores + query.length - origin_);
    const int64_t begin = query.begin - origin_, end = query.length + query.later_count - origin_;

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
  void mix(int64_t q, int64_t count, int64_t position, int64_t size, Rows<const float> values) {
    add_dense(count, size, a_.size, scores_.from(q, position - origin_), values,
              outputs_.from(q, 0));
  }

  // Adds what the queries of one token see after their prefix, a run of adjacent values at a time.
  void mix_later(int64_t q, int64_t count) {
    const Query& query = each_[q];
    const auto follows = [&](int64_t slot, int64_t before) {
      if (before < 0) return slot == before - 1;
      return slot == before + 1 && slot % a_.table.page_size != 0;
    };
    for (int64_t n = 0, next; n < query.later_count; n = next) {
      next = n + 1;
      while (next < query.later_count && follows(query.later[next], query.later[next - 1])) ++next;
      const int64_t slot = query.later[n];
      mix(q, count, query.length + n, next - n,
          slot < 0 ? fresh(a_.values, q).from(~slot, 0) : cached(a_.cached_values, q, slot));
    }
  }

  const Attention& a_;
  const int64_t head_, count_;
  int64_t origin_;   // the slot of the first score
  int64_t end_ = 0;  // of the slots that any query sees; the new keys' scores follow
  Query each_[kMostQueries];
  Rows<float> queries_, outputs_, scores_, transposed_;
  float* later_scores_;
};

// The tokens of one row.
struct SightRun {
  const Sight *first, *end;
};

// Whether two rows both read some full page.
inline bool share_a_page(const PageTable& table, const Sight& one, const Sight& other) {
  const int64_t begin = std::max(one.begin, other.begin), end = std::min(one.length, other.length);
  const int64_t size = table.page_size;
  return begin < end - end % std::max<int64_t>(size, 1) &&
         table[one.row][begin / size] == table[other.row][begin / size];
}

// The rows, in an order in which those that begin with the same pages are adjacent.
inline std::vector<SightRun> sorted_rows(const Attention& a) {
  std::vector<SightRun> rows;
  for (const Sight* sight = a.sights; sight < a.sights + a.sight_count; ++sight) {
    if (rows.empty() || sight->row != rows.back().first->row) rows.push_back({sight, sight});
    ++rows.back().end;
  }
  std::sort(rows.begin(), rows.end(), [&](const SightRun& one, const SightRun& other) {
    const int32_t *pages = a.table[one.first->row], *others = a.table[other.first->row];
    return std::lexicographical_compare(pages, pages + a.table.width, others,
                                        others + a.table.width);
  });
  return rows;
}

inline void attend(const Attention& a, const Threads& threads) {
  if (a.sight_count * a.group * a.kv_heads == 0) return;
  const std::vector<SightRun> rows = sorted_rows(a);
  std::vector<const Sight*> sights;
  std::vector<int64_t> families;  // where in `sights` each run of rows that share pages ends
  int64_t work = 0;
  for (size_t i = 0; i < rows.size(); ++i) {
    const auto [first, end] = rows[i];
    for (const Sight* sight = first; sight < end; ++sight) sights.push_back(sight);
    const int64_t keys = end[-1].end_slot - end[-1].first_slot + a.new_keys;
    work += 2 * ((end - first) * a.group + 8) * keys * a.kv_heads * a.size;
    if (i + 1 == rows.size() || !share_a_page(a.table, *first, *rows[i + 1].first)) {
      families.push_back(sights.size());
    }
  }

  // With few heads, their queries are split until each thread has an equal part.
  const int64_t heads = families.size() * a.kv_heads, workers = threads.worth(work);
  const int64_t even = heads < 4 * workers ? workers / std::gcd(heads, workers) : 1;
  std::vector<int64_t> starts{0};  // of the blocks, among the queries of `sights`
  for (const int64_t end : families) {
    const int64_t first = starts.back(), count = end * a.group - first;
    const int64_t parts =
        std::max(ceil_div(count, kMostQueries), std::min(even, ceil_div(count, 4)));
    for (int64_t part = 1; part <= parts; ++part) starts.push_back(first + count * part / parts);
  }
  const int64_t blocks = starts.size() - 1;
  threads.for_each(a.kv_heads * blocks, work, [&](int64_t task) {
    const int64_t first = starts[task % blocks], count = starts[task % blocks + 1] - first;
    QueryBlock(a, sights.data(), task / blocks, first, count).attend();
  });
}
