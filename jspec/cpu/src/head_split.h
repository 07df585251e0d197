// From a fused projection to queries, keys and values, for inclusion after vectors.h.

// Normalises a head, and rotates the first `angles` pairs of it.
inline void place_head(const HeadSplit& s, int64_t token, const RmsNorm& norm, const float* from,
                       float* to) {
  const float factor = norm.weight ? inverse_rms(from, s.size, norm.epsilon) : 1;
  for (int64_t i = 0; i < s.size; i += kLanes) {
    Floats values = load_some(from + i, s.size - i);
    if (norm.weight)
      values = values * factor * (load_some(norm.weight + i, s.size - i) + norm.offset);
    store_some(to + i, values, s.size - i);
  }
  for (int64_t i = 0; i < s.angles; i += kLanes) {
    const int64_t count = s.angles - i, angle = token * s.angles + i;
    const Floats cos = load_some(s.cos + angle, count), sin = load_some(s.sin + angle, count);
    const Floats first = load_some(to + i, count), second = load_some(to + s.angles + i, count);
    store_some(to + i, first * cos - second * sin, count);
    store_some(to + s.angles + i, second * cos + first * sin, count);
  }
}

inline void split_token(const HeadSplit& s, int64_t token) {
  const int64_t row = token / s.tokens, lane = token % s.tokens;
  for (int64_t head = 0; head < s.kv_heads; ++head) {
    const float* from = s.qkv + (token * s.kv_heads + head) * (s.group + 2) * s.size;
    float* queries = s.queries + (token * s.kv_heads + head) * s.group * s.size;
    for (int64_t n = 0; n < s.group; ++n, from += s.size) {
      place_head(s, token, s.query_norm, from, queries + n * s.size);
    }
    const int64_t slot = ((row * s.kv_heads + head) * s.tokens + lane) * s.size;
    place_head(s, token, s.key_norm, from, s.keys + slot);
    std::memcpy(s.values + slot, from + s.size, s.size * sizeof(float));
  }
}

inline void split_heads(const HeadSplit& s, const Threads& threads) {
  const int64_t floats = s.kv_heads * (s.group + 2) * s.size;
  threads.for_each(s.live, 4 * s.live * floats, [&](int64_t token) { split_token(s, token); });
}
