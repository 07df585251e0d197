#include "sights.h"

namespace jspec {

Sights::Sights(const TreeMasks& masks, int64_t capacity) {
  const int64_t tokens = masks.batch * masks.tokens, columns = masks.earlier + masks.new_keys;
  later_.reserve(tokens * columns);
  for (int64_t token = 0; token < tokens; ++token) {
    const int64_t row = token / masks.tokens;
    const int64_t length = std::clamp<int64_t>(masks.lengths[row], 0, capacity);
    add_token(token, row, std::clamp<int64_t>(masks.first_slots[token], 0, length), length);
    const bool* visible = masks.visible + token * columns;
    for (int64_t n = 0; n < std::min(masks.earlier, capacity - length); ++n) {
      if (visible[n]) add_slot(length + n);
    }
    for (int64_t key = 0; key < masks.new_keys; ++key) {
      if (visible[masks.earlier + key]) add_new_key(key);
    }
  }
}

Sights::Sights(const Reach& reach) {
  later_.reserve(reach.tokens * reach.recent_count);
  for (int64_t token = 0; token < reach.tokens; ++token) {
    const int64_t end = int64_t{reach.positions[token]} + 1;
    if (end <= 0) continue;
    const auto slot_of = [&](int64_t position) {
      return reach.recent[token * reach.recent_count + end - 1 - position];
    };
    const int64_t begin = reach.window > 0 ? std::max<int64_t>(end - reach.window, 0) : 0;
    int64_t length = std::max(begin, end - reach.recent_count);
    while (length < end && slot_of(length) == length) ++length;
    add_token(token, reach.rows[token], begin, length);
    for (int64_t position = length; position < end; ++position) add_slot(slot_of(position));
  }
}

void Sights::add_token(int64_t token, int64_t row, int64_t begin, int64_t length) {
  sights_.push_back({token, row, begin, length, later_.data() + later_.size(), 0, begin, length});
}

void Sights::add_slot(int32_t slot) {
  Sight& sight = sights_.back();
  later_.push_back(slot);
  ++sight.later_count;
  sight.first_slot = std::min<int64_t>(sight.first_slot, slot);
  sight.end_slot = std::max(sight.end_slot, int64_t{slot} + 1);
}

void Sights::add_new_key(int32_t key) {
  later_.push_back(~key);
  ++sights_.back().later_count;
}

}  // namespace jspec
