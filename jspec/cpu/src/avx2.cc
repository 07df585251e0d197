#if defined(__x86_64__)
#include <immintrin.h>

#include "kernels.h"

JSPEC_BEGIN_TARGET("avx2,fma,f16c")
namespace jspec::avx2 {

constexpr int kLanes = 8, kRegisters = 16;
typedef float Floats __attribute__((vector_size(32)));
typedef int32_t Ints __attribute__((vector_size(32)));
typedef uint32_t Words __attribute__((vector_size(32)));

// In this form a sum stays in its register. GCC would move the sums around, and spill some.
JSPEC_INLINE Floats fma(Floats a, Floats b, Floats c) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
  return c;
}

JSPEC_INLINE Words load_shorts(const uint16_t* from) {
  return (Words)_mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

JSPEC_INLINE Floats widen_float16(Words words) {
  const __m128i low = _mm256_castsi256_si128((__m256i)words);
  return _mm256_cvtph_ps(_mm_packus_epi32(low, _mm256_extracti128_si256((__m256i)words, 1)));
}

// Keeps the compiler from regrouping a sum, which would take more registers than there are.
JSPEC_INLINE Ints in_order(Ints sums) {
  asm("" : "+v"(sums));
  return sums;
}

// The sums are 16 bits wide, two to a lane.
JSPEC_INLINE Ints add_nibble_products(Ints sums, Words codes, Words inputs) {
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs);
  return in_order((Ints)_mm256_add_epi16((__m256i)sums, pairs));
}

JSPEC_INLINE Ints nibble_total(Ints pairs) {
  return (Ints)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1));
}

JSPEC_INLINE Ints add_byte_products(Ints sums, Words codes, Words inputs) {
  return in_order(sums + nibble_total((Ints)_mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs)));
}

#include "all_kernels.h"

}  // namespace jspec::avx2
JSPEC_END_TARGET
#endif
