// Quantised products with VNNI, which multiplies and adds four bytes in one instruction.
#if defined(__x86_64__)
#include <immintrin.h>

#include "kernels.h"

JSPEC_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
namespace jspec::avx512_vnni {

#include "avx512.h"

JSPEC_INLINE Ints add_byte_products(Ints sums, Words codes, Words inputs) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)inputs);
}

JSPEC_INLINE Ints add_nibble_products(Ints sums, Words codes, Words inputs) {
  return add_byte_products(sums, codes, inputs);
}

JSPEC_INLINE Ints nibble_total(Ints sums) { return sums; }

// clang-format off
#include "vectors.h"
#include "products.h"
#include "rounded.h"
// clang-format on

}  // namespace jspec::avx512_vnni
JSPEC_END_TARGET
#endif
