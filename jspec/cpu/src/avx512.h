// What the kinds of AVX-512 have in common, for inclusion in each one's namespace.

constexpr int kLanes = 16, kRegisters = 32;
typedef float Floats __attribute__((vector_size(64)));
typedef int32_t Ints __attribute__((vector_size(64)));
typedef uint32_t Words __attribute__((vector_size(64)));

// GCC 12 warns of uninitialised values in the conversions that take no mask.
constexpr __mmask16 kAllLanes = 0xffff;

JSPEC_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

JSPEC_INLINE Words load_shorts(const uint16_t* from) {
  const __m256i shorts = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  return (Words)_mm512_maskz_cvtepu16_epi32(kAllLanes, shorts);
}

JSPEC_INLINE Floats widen_float16(Words words) {
  return _mm512_maskz_cvtph_ps(kAllLanes, _mm512_maskz_cvtepi32_epi16(kAllLanes, (__m512i)words));
}
