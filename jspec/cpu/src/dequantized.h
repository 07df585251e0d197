// Float32 inputs times quantised weights that are restored in registers, for inclusion after
// exact.h. Nothing is rounded that a product with the restored matrix wouldn't round.

template <Format kFormat>
struct Dequantized {
  static constexpr int kBits = kFormat == Format::kInt4 ? 4 : 8, kPerWord = 32 / kBits;
  static constexpr int kColumns = 2, kRows = (kRegisters - 9) / kColumns;

  using Inputs = Exact<Format::kFloat32>::Inputs;

  static void prepare(const float* block, int64_t size, Inputs& inputs) {
    Exact<Format::kFloat32>::prepare(block, size, inputs);
  }

  static JSPEC_INLINE Words moved(Words word, int from, int to) {
    return from < to ? word << (to - from) : word >> (from - to);
  }

  // The n-th code of each word, plus 2^kBits if it is an integer.
  static JSPEC_INLINE Floats code(Words word, int n) {
    const int first_bit = kBits == 4 ? n % 4 * 8 + n / 4 * 4 : 8 * n;
    if constexpr (kFormat == Format::kFp8) {
      const Floats normal = (Floats)((moved(word, first_bit, 20) & 0x7f << 20) + (120 << 23));
      // With an exponent of 0 there is no leading 1, and only then is this the smaller.
      const Floats subnormal = fma(normal, splat(2.f), splat(-0x1p-6f));
      const Words sign = moved(word, first_bit + 7, 31) & 0x80000000;
      return (Floats)((Words)(normal < subnormal ? normal : subnormal) | sign);
    } else {
      // At the top of a mantissa it needs no conversion.
      constexpr uint32_t kPlace = 23 - kBits, kMask = ((1 << kBits) - 1) << kPlace;
      return (Floats)((moved(word, first_bit, kPlace) & kMask) | (127 + kBits) << 23);
    }
  }

  template <int R, int C>
  static JSPEC_INLINE void add(Floats (&sums)[R][C], Cursor at, const Inputs* inputs,
                               int64_t size) {
    constexpr float kExcess = kFormat == Format::kFp8 ? 0 : 1.5f * (1 << kBits);
    for (int64_t start = 0; start < size; start += kGroup, at.groups.advance()) {
      Floats scales[C], offsets[C];
      JSPEC_UNROLL for (int c = 0; c < C; ++c) {
        scales[c] = at.groups.scale(c * kLanes);
        offsets[c] = (-kExcess - at.groups.zero(c * kLanes)) * scales[c];
      }
      for (int64_t i = start; i < start + kGroup; i += kPerWord, at.next_word()) {
        at.prefetch();
        JSPEC_UNROLL for (int n = 0; n < kPerWord; ++n) {
          Floats weights[C];
          JSPEC_UNROLL for (int c = 0; c < C; ++c) {
            weights[c] = fma(code(load<Words>(at.words + c * kLanes), n), scales[c], offsets[c]);
          }
          JSPEC_UNROLL for (int r = 0; r < R; ++r) {
            const Floats x = splat(inputs[r].values[i + n]);
            JSPEC_UNROLL for (int c = 0; c < C; ++c) sums[r][c] = fma(weights[c], x, sums[r][c]);
          }
          if (R > 4) asm("" : "+r"(at.words));  // loads the words again, for lack of registers
        }
      }
    }
  }
};

inline void multiply_dequantized(const Product& p, const Threads& threads) {
  if (p.format == Format::kInt4) return multiply<Dequantized<Format::kInt4>>(p, threads);
  if (p.format == Format::kInt8) return multiply<Dequantized<Format::kInt8>>(p, threads);
  multiply<Dequantized<Format::kFp8>>(p, threads);
}
