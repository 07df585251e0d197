// Products of bfloat16 inputs and weights, with two multiplications a lane in one instruction.
#if defined(__x86_64__)
#include <immintrin.h>

#include "kernels.h"

JSPEC_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")
namespace jspec::avx512_bf16 {

// clang-format off
#include "avx512.h"
#include "vectors.h"
#include "products.h"
// clang-format on

struct Bfloat16 {
  static constexpr int kPerWord = 2, kColumns = 2, kRows = 12;

  struct Inputs {
    uint32_t pairs[kBlock / 2];
  };

  static void prepare(const float* block, int64_t size, Inputs& inputs) {
    for (int64_t i = 0; i < size; i += 2 * kLanes) {
      store(inputs.pairs + i / 2, _mm512_cvtne2ps_pbh(load(block + i + kLanes), load(block + i)));
    }
  }

  template <int R, int C>
  static JSPEC_INLINE void add(Floats (&sums)[R][C], Cursor at, const Inputs* inputs,
                               int64_t size) {
    for (int64_t i = 0; i < size / 2; ++i, at.next_word()) {
      at.prefetch();
      JSPEC_UNROLL for (int r = 0; r < R; ++r) {
        const __m512bh x = (__m512bh)splat(inputs[r].pairs[i]);
        JSPEC_UNROLL for (int c = 0; c < C; ++c) {
          sums[r][c] = _mm512_dpbf16_ps(sums[r][c], load<__m512bh>(at.words + c * kLanes), x);
        }
      }
    }
  }
};

void multiply_bfloat16(const Product& p, const Threads& threads) { multiply<Bfloat16>(p, threads); }

}  // namespace jspec::avx512_bf16
JSPEC_END_TARGET
#endif
