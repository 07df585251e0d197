// Vector arithmetic, for inclusion in an instruction set's namespace. That must first define:
//
//   kLanes, kRegisters             floats in a vector; vectors in the register file
//   Floats, Ints, Words            vectors of float, int32_t and uint32_t
//   fma(a, b, c)                   a * b + c
//   load_shorts(from)              a uint16_t into each lane
//   widen_float16(words)           from the low half of each word; the high half is 0
//
// and for rounded.h:
//
//   add_byte_products(s, u, i)     adds to each lane its four unsigned bytes times signed ones
//   add_nibble_products(s, u, i)   the same for bytes under 16, up to 8 times, in any form that...
//   nibble_total(s)                ...this turns into a lane's sum

// With memcpy in its place, GCC would keep a tile's sums on the stack.
template <class Vector>
struct __attribute__((packed, may_alias)) Unaligned {
  Vector value;
};

template <class Vector = Floats>
JSPEC_INLINE Vector load(const void* from) {
  return static_cast<const Unaligned<Vector>*>(from)->value;
}

template <class Vector>
JSPEC_INLINE void store(void* to, Vector vector) {
  static_cast<Unaligned<Vector>*>(to)->value = vector;
}

// The first `count` lanes, or all if there are that many. The others are 0.
JSPEC_INLINE Floats load_some(const float* from, int64_t count) {
  if (count >= kLanes) return load(from);
  Floats vector{};
  if (count > 0) std::memcpy(&vector, from, count * sizeof(float));
  return vector;
}

JSPEC_INLINE void store_some(float* to, Floats vector, int64_t count) {
  if (count >= kLanes) return store(to, vector);
  if (count > 0) std::memcpy(to, &vector, count * sizeof(float));
}

JSPEC_INLINE Floats splat(float value) { return value - Floats{}; }
JSPEC_INLINE Words splat(uint32_t value) { return value + Words{}; }
JSPEC_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }

// Lane i of the result is lane `Index::of(i)` of a and b laid end to end.
template <class Index, class Vector, int... kLane>
JSPEC_INLINE Vector shuffle(Vector a, Vector b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Index::of(kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{Index::of(kLane)...});
#endif
}

template <class Index, class Vector>
JSPEC_INLINE Vector shuffle(Vector a, Vector b) {
  return shuffle<Index>(a, b, std::make_integer_sequence<int, kLanes>{});
}

template <int kFirst>
struct EverySecond {
  static constexpr int of(int i) { return kFirst + 2 * i; }
};

template <int kFirst>
struct Interleaved {
  static constexpr int of(int i) { return kFirst + i / 2 + i % 2 * kLanes; }
};

template <int kStep>
struct Rotated {
  static constexpr int of(int i) { return (i + kStep) % kLanes; }
};

template <int kStep = kLanes / 2>
JSPEC_INLINE float sum_of(Floats vector) {
  if constexpr (kStep == 0) {
    return vector[0];
  } else {
    return sum_of<kStep / 2>(vector + shuffle<Rotated<kStep>>(vector, vector));
  }
}

template <int kStep = kLanes / 2>
JSPEC_INLINE float max_of(Floats vector) {
  if constexpr (kStep == 0) {
    return vector[0];
  } else {
    return max_of<kStep / 2>(max(vector, shuffle<Rotated<kStep>>(vector, vector)));
  }
}

template <int kStep = kLanes / 2>
JSPEC_INLINE bool any(Ints mask) {
  if constexpr (kStep == 0) {
    return mask[0];
  } else {
    return any<kStep / 2>(mask | shuffle<Rotated<kStep>>(mask, mask));
  }
}

JSPEC_INLINE Words lane_numbers() {
  static constexpr uint32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Words>(kNumbers);
}

JSPEC_INLINE void transpose(Floats (&rows)[kLanes]) {
  JSPEC_UNROLL for (int round = 1; round < kLanes; round *= 2) {
    Floats mixed[kLanes];
    JSPEC_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = shuffle<Interleaved<0>>(rows[i], rows[i + kLanes / 2]);
      mixed[2 * i + 1] = shuffle<Interleaved<kLanes / 2>>(rows[i], rows[i + kLanes / 2]);
    }
    JSPEC_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
}

// To the nearest whole number, ties to even, for magnitudes under 2^22.
JSPEC_INLINE Floats round(Floats x) { return (x + 0x1.8p23f) - 0x1.8p23f; }

JSPEC_INLINE Floats round_to_bfloat16(Floats x) {
  const Words bits = (Words)x;
  return x == x ? (Floats)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000) : x;
}

// Within 2 units in the last place. It is 0 below -87, stops growing at 88, and keeps NaN.
JSPEC_INLINE Floats exp(Floats x) {
  const Floats bounded = x > 88.f ? splat(88.f) : x < -87.f ? splat(-87.f) : x;
  const Floats twos = round(bounded * 1.44269504f);
  // ln 2 in two parts, of which the first has so few bits that its product is exact.
  const Floats rest = fma(twos, splat(2.12194440e-4f), fma(twos, splat(-0.693359375f), bounded));
  constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f};
  Floats series = splat(1.f / 5040);
  JSPEC_UNROLL for (float term : kTaylor) series = fma(series, rest, splat(term));
  const Floats power = (Floats)((Words)(twos + (0x1.8p23f + 127)) << 23);
  return x < -87.f ? Floats{} : series * power;
}

JSPEC_INLINE Floats sigmoid(Floats x) { return 1.f / (1.f + exp(-x)); }
JSPEC_INLINE Floats tanh(Floats x) { return 2.f * sigmoid(2.f * x) - 1.f; }

// What a row must be multiplied by to have a root mean square of 1.
JSPEC_INLINE float inverse_rms(const float* row, int64_t size, float epsilon) {
  Floats squares{};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats values = load_some(row + i, size - i);
    squares = fma(values, values, squares);
  }
  return 1 / std::sqrt(sum_of(squares) / size + epsilon);
}
