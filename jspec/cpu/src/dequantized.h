// Float32 inputs times quantised weights, for inclusion after products.h. Neither is rounded.
//
// A group's codes are multiplied as they are, and its zero and scale are applied to their sum. That
// leaves the multipliers nothing to do for a weight but its products.

template <Format kFormat, int kTileColumns = 2>
struct Dequantized {
  static constexpr bool kIsInteger = kFormat != Format::kFp8;
  static constexpr int kBits = kFormat == Format::kInt4 ? 4 : 8, kPerWord = 32 / kBits;
  static constexpr int kColumns = kTileColumns;
  static constexpr int kRows = std::min(12, (kRegisters - (kIsInteger ? 2 : 6)) / kColumns - 1);

  struct Inputs {
    float values[kBlock];         // each divided by its code's `factor`
    float sums[kBlock / kGroup];  // of the inputs as they were given
  };

  static constexpr int first_bit(int n) { return kBits == 4 ? n % 4 * 8 + n / 4 * 4 : 8 * n; }

  // An integer is converted where it lies in its word, unless it would be taken for a sign there.
  static constexpr bool stays_in_place(int n) { return kIsInteger && n < kPerWord - 1; }
  static constexpr float factor(int n) { return stays_in_place(n) ? 1 << first_bit(n) : 1; }

  static void prepare(const float* block, int64_t size, Inputs& inputs) {
    static constexpr auto kInverses = [] {
      std::array<float, kGroup> inverses{};
      for (int i = 0; i < kGroup; ++i) inverses[i] = 1 / factor(i % kPerWord);
      return inverses;
    }();
    for (int64_t start = 0; start < size; start += kGroup) {
      Floats sums{};
      for (int64_t i = 0; i < kGroup; i += kLanes) {
        const Floats values = load(block + start + i);
        store(inputs.values + start + i, values * load(&kInverses[i]));
        sums += values;
      }
      inputs.sums[start / kGroup] = sum_of(sums);
    }
  }

  static JSPEC_INLINE Words moved(Words word, int from, int to) {
    return from < to ? word << (to - from) : word >> (from - to);
  }

  // The n-th code of each word as it is stored, times `factor(n)`.
  static JSPEC_INLINE Floats code(Words word, int n) {
    if constexpr (kIsInteger) {
      constexpr uint32_t kMask = (1 << kBits) - 1;
      const Words bits = stays_in_place(n) ? word & kMask << first_bit(n) : word >> first_bit(n);
      return __builtin_convertvector((Ints)bits, Floats);
    } else {
      const Floats normal = (Floats)((moved(word, first_bit(n), 20) & 0x7f << 20) + (120 << 23));
      // With an exponent of 0 there is no leading 1, and only then is this the smaller.
      const Floats subnormal = fma(normal, splat(2.f), splat(-0x1p-6f));
      const Words sign = moved(word, first_bit(n) + 7, 31) & 0x80000000;
      return (Floats)((Words)(normal < subnormal ? normal : subnormal) | sign);
    }
  }

  template <int R, int C>
  static JSPEC_INLINE void add_word(Floats (&dots)[R][C], Cursor& at, const Inputs* inputs,
                                    int64_t i) {
    JSPEC_UNROLL for (int n = 0; n < kPerWord; ++n) {
      Floats codes[C];
      JSPEC_UNROLL for (int c = 0; c < C; ++c) {
        codes[c] = code(load<Words>(at.words + c * kLanes), n);
      }
      JSPEC_UNROLL for (int r = 0; r < R; ++r) {
        const Floats x = splat(inputs[r].values[i + n]);
        JSPEC_UNROLL for (int c = 0; c < C; ++c) dots[r][c] = fma(codes[c], x, dots[r][c]);
      }
      if (R * C > kRegisters / 4) asm("" : "+r"(at.words));  // loads them again, to free registers
    }
  }

  template <int R, int C>
  static JSPEC_INLINE void add(Floats (&sums)[R][C], Cursor at, const Inputs* inputs,
                               int64_t size) {
    constexpr float kExcess = kIsInteger ? 1 << (kBits - 1) : 0;
    for (int64_t start = 0; start < size; start += kGroup, at.groups.advance()) {
      Floats dots[R][C];
      JSPEC_UNROLL for (int c = 0; c < C; ++c) {
        const Floats offsets = -kExcess - at.groups.zero(c * kLanes);
        JSPEC_UNROLL for (int r = 0; r < R; ++r) {
          dots[r][c] = offsets * inputs[r].sums[start / kGroup];
        }
      }
      for (int64_t i = start; i < start + kGroup; i += kPerWord, at.next_word()) {
        at.prefetch();
        add_word(dots, at, inputs, i);
      }
      JSPEC_UNROLL for (int c = 0; c < C; ++c) {
        const Floats scales = at.groups.scale(c * kLanes);
        JSPEC_UNROLL for (int r = 0; r < R; ++r) sums[r][c] = fma(dots[r][c], scales, sums[r][c]);
      }
    }
  }
};

template <Format kFormat>
void multiply_codes(const Product& p, const Threads& threads) {
  if constexpr (kLanes < 16) {
    // With few rows, two vectors of sums would each wait for its last addition.
    if (p.rows <= 2) return multiply<Dequantized<kFormat, 4>>(p, threads);
  }
  multiply<Dequantized<kFormat>>(p, threads);
}

inline void multiply_dequantized(const Product& p, const Threads& threads) {
  if (p.format == Format::kInt4) return multiply_codes<Format::kInt4>(p, threads);
  if (p.format == Format::kInt8) return multiply_codes<Format::kInt8>(p, threads);
  multiply_codes<Format::kFp8>(p, threads);
}
