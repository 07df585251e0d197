// Lists the keys that each token sees, from either way of describing a pass.
#pragma once

#include "kernels.h"

namespace jspec {

// A grid of rows and tokens, after a prefix in each row.
struct TreeMasks {
  int64_t batch, tokens, earlier, new_keys;  // B, T, E, M
  const int32_t* lengths;                    // [B] of the prefix
  const int32_t* first_slots;                // [B, T] where each token's window starts
  const bool* visible;  // [B, T, E + M] the slots after the prefix, then the new keys
};

// A flat list of tokens, as in reach.py.
struct Reach {
  int64_t tokens, recent_count;  // T, W
  const int32_t *rows, *positions, *recent;
  int64_t window;  // none is 0
};

class Sights {
 public:
  Sights(const TreeMasks& masks, int64_t capacity);
  explicit Sights(const Reach& reach);
  Sights(const Sights&) = delete;

  const Sight* begin() const { return sights_.data(); }
  const Sight* end() const { return begin() + size(); }
  int64_t size() const { return sights_.size(); }

 private:
  void add_token(int64_t token, int64_t row, int64_t begin, int64_t length);
  void add_slot(int32_t slot);
  void add_new_key(int32_t key);

  std::vector<Sight> sights_;
  std::vector<int32_t> later_;  // reserved in full, since the sights point into it
};

}  // namespace jspec
