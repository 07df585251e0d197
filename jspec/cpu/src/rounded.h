// Products for draft models, for inclusion after products.h.

// Unsigned codes times inputs that are rounded to bytes, with a scale for each group of either.
template <int kBits>
struct Rounded {
  static constexpr int kPerWord = 32 / kBits;
  static constexpr int kColumns = kRegisters / 16, kRows = kLanes == 16 ? 6 : 4;
  static constexpr float kZero = 1 << (kBits - 1);
  // Without VNNI, two products must fit in 16 bits.
  static constexpr float kHighest = kBits == 8 ? 63 : 127;

  struct Inputs {
    int8_t codes[kBlock];
    float scales[kBlock / kGroup];
    float offsets[kBlock / kGroup];  // which take the weights' zero out again
  };

  static void prepare(const float* block, int64_t size, Inputs& inputs) {
    typedef int8_t Bytes __attribute__((vector_size(kLanes)));
    for (int64_t start = 0; start < size; start += kGroup) {
      Floats peaks{}, sums{};
      for (int64_t i = start; i < start + kGroup; i += kLanes) {
        peaks = max(peaks, (Floats)(load<Words>(block + i) & 0x7fffffff));
      }
      const float peak = max_of(peaks), scale = peak / kHighest;
      for (int64_t i = start; i < start + kGroup; i += kLanes) {
        const Floats codes = round(load(block + i) * (peak > 0 ? kHighest / peak : 0));
        const Ints whole = __builtin_convertvector(codes, Ints);
        store(inputs.codes + i, __builtin_convertvector(whole, Bytes));
        sums += codes;
      }
      inputs.scales[start / kGroup] = scale;
      inputs.offsets[start / kGroup] = -kZero * sum_of(sums) * scale;
    }
  }

  template <int R, int C>
  static JSPEC_INLINE void add_four(Ints (&dots)[R][C], const Words (&codes)[C],
                                    const Inputs* inputs, int64_t i) {
    JSPEC_UNROLL for (int r = 0; r < R; ++r) {
      const Words x = splat(load<uint32_t>(inputs[r].codes + i));
      JSPEC_UNROLL for (int c = 0; c < C; ++c) {
        dots[r][c] = kBits == 8 ? add_byte_products(dots[r][c], codes[c], x)
                                : add_nibble_products(dots[r][c], codes[c], x);
      }
    }
  }

  template <int R, int C>
  static JSPEC_INLINE void add(Floats (&sums)[R][C], Cursor at, const Inputs* inputs,
                               int64_t size) {
    const uint16_t* own_scales = at.groups.all->scales + at.groups.place;
    for (int64_t group = 0; group < size / kGroup; ++group, own_scales += kPanel) {
      __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(own_scales) + 1024));
      Ints dots[R][C] = {};
      JSPEC_UNROLL for (int word = 0; word < kGroup / kPerWord; ++word) {
        at.prefetch();
        JSPEC_UNROLL for (int half = 0; half < kPerWord / 4; ++half) {
          Words codes[C];
          JSPEC_UNROLL for (int c = 0; c < C; ++c) {
            codes[c] = load<Words>(at.words + c * kLanes);
            if (kBits == 4) codes[c] = codes[c] >> 4 * half & 0x0f0f0f0f;
          }
          add_four(dots, codes, inputs, group * kGroup + word * kPerWord + 4 * half);
        }
        at.next_word();
      }
      JSPEC_UNROLL for (int c = 0; c < C; ++c) {
        const Floats scales = (Floats)(load_shorts(own_scales + c * kLanes) << 16);
        JSPEC_UNROLL for (int r = 0; r < R; ++r) {
          const Ints dot = kBits == 8 ? dots[r][c] : nibble_total(dots[r][c]);
          const Floats scaled =
              fma(__builtin_convertvector(dot, Floats), splat(inputs[r].scales[group]),
                  splat(inputs[r].offsets[group]));
          sums[r][c] = fma(scaled, scales, sums[r][c]);
        }
      }
    }
  }
};

void multiply_rounded(const Product& p, const Threads& threads) {
  (p.format == Format::kInt8 ? multiply<Rounded<8>> : multiply<Rounded<4>>)(p, threads);
}
