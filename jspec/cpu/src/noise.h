// The Gumbel noise of noise.py, for inclusion after vectors.h. Users' seeds depend on it.

constexpr float kMostNoise = 16.7f;  // above -log(-log(1 - 2^-24))

constexpr int kHashes = 4;  // vectors at once, since each step of a hash waits for the last

// The first word of Threefry-2x32 with 20 rounds, as a number strictly between 0 and 1.
template <int N>
JSPEC_INLINE void uniforms(const Noise& noise, const Words (&tokens)[N], Floats (&results)[N]) {
  constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  const uint32_t schedule[] = {noise.key0, noise.key1, noise.key0 ^ noise.key1 ^ 0x1BD11BDA};
  Words x0[N], x1[N];
  JSPEC_UNROLL for (int n = 0; n < N; ++n) {
    x0[n] = splat(noise.position + noise.key0), x1[n] = tokens[n] + noise.key1;
  }
  JSPEC_UNROLL for (uint32_t group = 1; group <= 5; ++group) {
    JSPEC_UNROLL for (int bits : kRotations[(group - 1) % 2]) {
      JSPEC_UNROLL for (int n = 0; n < N; ++n) {
        x0[n] += x1[n];
        x1[n] = (x1[n] << bits | x1[n] >> (32 - bits)) ^ x0[n];
      }
    }
    JSPEC_UNROLL for (int n = 0; n < N; ++n) {
      x0[n] += schedule[group % 3], x1[n] += schedule[(group + 1) % 3] + group;
    }
  }
  JSPEC_UNROLL for (int n = 0; n < N; ++n) {
    results[n] = (__builtin_convertvector((Ints)(x0[n] >> 9), Floats) + 0.5f) * 0x1p-23f;
  }
}

// Of positive normal numbers. It is Cephes' polynomial, in the order in which XLA evaluates it.
JSPEC_INLINE Floats log(Floats x) {
  const Floats fraction = (Floats)(((Words)x & 0x007fffff) | 0x3f000000);  // from 1/2 to 1
  const Ints is_low = fraction < 0.707106781186547524f;                    // -1 where true
  const Floats twos = __builtin_convertvector(((Ints)x >> 23) - 126 + is_low, Floats);
  const Floats rest = (fraction - 1.f) + (is_low ? fraction : Floats{});
  const Floats square = rest * rest, cube = square * rest;
  constexpr float kTerms[3][3] = {{7.0376836292e-2f, -1.1514610310e-1f, 1.1676998740e-1f},
                                  {-1.2420140846e-1f, 1.4249322787e-1f, -1.6668057665e-1f},
                                  {2.0000714765e-1f, -2.4999993993e-1f, 3.3333331174e-1f}};
  Floats series{};
  JSPEC_UNROLL for (const auto& terms : kTerms) {
    const Floats quadratic =
        fma(fma(rest, splat(terms[0]), splat(terms[1])), rest, splat(terms[2]));
    series = fma(series, cube, quadratic);
  }
  // ln 2 in two parts, as in `exp`.
  return (rest - 0.5f * square) + fma(series, cube, twos * -2.12194440e-4f) + twos * 0.693359375f;
}

JSPEC_INLINE Floats gumbel(Floats uniform) { return -log(-log(uniform)); }

// More than `gumbel`, from an exponent alone: -log(u) is at least 1 - u.
JSPEC_INLINE Floats gumbel_bound(Floats uniform) {
  return 0.7f * __builtin_convertvector(127 - ((Ints)(1.f - uniform) >> 23), Floats);
}

inline float noise_of(const Noise& noise, uint32_t token) {
  Floats uniform[1];
  uniforms(noise, {splat(token)}, uniform);
  return gumbel(uniform[0])[0];
}

inline void fill_with_noise(const Noise& noise, const int32_t* tokens, int64_t count, float* to) {
  constexpr int64_t kParts = 8, kRun = kParts * kHashes * kLanes;
  for (int64_t start = 0; start < count; start += kRun) {
    const int64_t size = std::min(kRun, count - start);
    Words ids[kParts][kHashes] = {};
    Floats values[kParts][kHashes];
    std::memcpy(ids, tokens + start, size * sizeof(int32_t));
    for (int part = 0; part < kParts; ++part) uniforms(noise, ids[part], values[part]);
    // The two logarithms have a loop each, so that those of several vectors overlap.
    for (int logarithm = 0; logarithm < 2; ++logarithm) {
      for (auto& part : values) {
        for (Floats& vector : part) vector = -log(vector);
      }
    }
    std::memcpy(to + start, values, size * sizeof(float));
  }
}
