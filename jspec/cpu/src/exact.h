// Float32 inputs times weights that are widened in registers, for inclusion after products.h.

template <Format kFormat>
struct Exact {
  static constexpr int kPerWord = 2;
  static constexpr int kColumns = kLanes == 4 && kRegisters == 32 ? 4 : 2;
  static constexpr int kRows = std::min(12, (kRegisters - 2) / kColumns - 1);

  struct Inputs {
    float values[kBlock];
  };

  static void prepare(const float* block, int64_t size, Inputs& inputs) {
    std::memcpy(inputs.values, block, size * sizeof(float));
  }

  template <int kHalf>
  static JSPEC_INLINE Floats widen(const uint32_t* words, const uint32_t* lower_words) {
    const Words word = load<Words>(words);
    if constexpr (kFormat == Format::kFloat16) {
      return widen_float16(kHalf ? word >> 16 : word & 0xffff);
    }
    Words bits = kHalf ? word & 0xffff0000 : word << 16;
    if constexpr (kFormat == Format::kFloat32) {
      const Words lower = load<Words>(lower_words);
      bits |= kHalf ? lower >> 16 : lower & 0xffff;
    }
    return (Floats)bits;
  }

  template <int kHalf, int R, int C>
  static JSPEC_INLINE void add_input(Floats (&sums)[R][C], const Cursor& at, const Inputs* inputs,
                                     int64_t i) {
    Floats weights[C];
    JSPEC_UNROLL for (int c = 0; c < C; ++c) {
      weights[c] = widen<kHalf>(at.words + c * kLanes, at.lower_words + c * kLanes);
    }
    JSPEC_UNROLL for (int r = 0; r < R; ++r) {
      const Floats x = splat(inputs[r].values[i + kHalf]);
      JSPEC_UNROLL for (int c = 0; c < C; ++c) sums[r][c] = fma(weights[c], x, sums[r][c]);
    }
  }

  template <int R, int C>
  static JSPEC_INLINE void add(Floats (&sums)[R][C], Cursor at, const Inputs* inputs,
                               int64_t size) {
    const uintptr_t to_lower = uintptr_t(at.lower_words) - uintptr_t(at.words);
    for (int64_t i = 0; i < size; i += 2, at.next_word()) {
      at.prefetch();
      add_input<0>(sums, at, inputs, i);
      asm("" : "+r"(at.words));  // loads the words again, since there is no register to keep them
      add_input<1>(sums, at, inputs, i);
      if constexpr (kFormat == Format::kFloat32) at.prefetch(to_lower), at.lower_words += kPanel;
    }
  }
};

inline void multiply_exact(const Product& p, const Threads& threads) {
  if (p.format == Format::kBfloat16) return multiply<Exact<Format::kBfloat16>>(p, threads);
  if (p.format == Format::kFloat16) return multiply<Exact<Format::kFloat16>>(p, threads);
  multiply<Exact<Format::kFloat32>>(p, threads);
}
