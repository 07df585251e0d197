#if defined(__x86_64__)
#include <immintrin.h>

#include "kernels.h"

JSPEC_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
namespace jspec::avx512 {

#include "avx512.h"

// Keeps the compiler from regrouping a sum, which would take more registers than there are.
JSPEC_INLINE Ints in_order(Ints sums) {
  asm("" : "+v"(sums));
  return sums;
}

// The sums are 16 bits wide, two to a lane.
JSPEC_INLINE Ints add_nibble_products(Ints sums, Words codes, Words inputs) {
  const __m512i pairs = _mm512_maddubs_epi16((__m512i)codes, (__m512i)inputs);
  return in_order((Ints)_mm512_add_epi16((__m512i)sums, pairs));
}

JSPEC_INLINE Ints nibble_total(Ints pairs) {
  return (Ints)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1));
}

JSPEC_INLINE Ints add_byte_products(Ints sums, Words codes, Words inputs) {
  return in_order(sums + nibble_total((Ints)_mm512_maddubs_epi16((__m512i)codes, (__m512i)inputs)));
}

#include "all_kernels.h"

}  // namespace jspec::avx512
JSPEC_END_TARGET
#endif
