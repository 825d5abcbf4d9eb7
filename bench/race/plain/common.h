// Yardsticks: what one AVX2 core can do with an ordinary loop for one kind of work.
// They assume ordinary data (a mean within a few deviations of 0, finite parameters), and take
// only the shapes that with_plain_c.py gives them. They show a speed to reach, and are no part of
// the package.
#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

typedef __m256 V;
typedef __m256i I;
typedef struct { void *x, *y; float *dy, *weight, *bias, *mean, *var, *spare; long n, c, h, w, k, s, p, relu; } Job;

#define load _mm256_loadu_ps
#define store _mm256_storeu_ps
#define all _mm256_set1_ps
#define fma _mm256_fmadd_ps
#define vmax _mm256_max_ps
#define bits _mm256_castps_si256
#define real _mm256_castsi256_ps
#define iload(p) _mm256_loadu_si256((I *)(p))
#define istore(p, v) _mm256_storeu_si256((I *)(p), v)
#define INLINE static inline __attribute__((always_inline))
#define EACH(k, n) _Pragma("GCC unroll 16") for (int k = 0; k < (n); k++)
#define UNROLLED _Pragma("GCC unroll 4")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define EPS 1e-5f

INLINE float total(V v) { v = _mm256_hadd_ps(v, v); v = _mm256_hadd_ps(v, v); return v[0] + v[4]; }
INLINE V totals(V *v) {  // of eight vectors, a lane for each
    V a = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
    V b = _mm256_hadd_ps(_mm256_hadd_ps(v[4], v[5]), _mm256_hadd_ps(v[6], v[7]));
    return _mm256_permute2f128_ps(a, b, 0x20) + _mm256_permute2f128_ps(a, b, 0x31);
}

INLINE float largest(V v) {
    v = vmax(v, _mm256_permute2f128_ps(v, v, 1)), v = vmax(v, _mm256_permute_ps(v, 0x4E));
    return vmax(v, _mm256_permute_ps(v, 0xB1))[0];
}
INLINE V last_lanes(long count) { return real(_mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(7, 6, 5, 4, 3, 2, 1, 0))); }
INLINE V from_int8(void *x) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(x))); }
INLINE I to_int8(I *q) {  // of four vectors
    I packed = _mm256_packs_epi16(_mm256_packs_epi32(q[0], q[1]), _mm256_packs_epi32(q[2], q[3]));
    return _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

// bfloat16: even and odd elements stay in their 32-bit lanes, so nothing is shuffled.
INLINE V even(I v) { return real(_mm256_slli_epi32(v, 16)); }
INLINE V odd(I v) { return real(v & _mm256_set1_epi32(0xffff0000)); }
INLINE I rounded(V v) {
    I tie = _mm256_srli_epi32(bits(v), 16) & _mm256_set1_epi32(1);
    return _mm256_add_epi32(_mm256_add_epi32(bits(v), _mm256_set1_epi32(0x7fff)), tie);
}
INLINE I paired(V e, V o) { return _mm256_blend_epi16(_mm256_srli_epi32(rounded(e), 16), rounded(o), 0xAA); }
static inline void split(float *from, float *to, long n) {
    for (long i = 0; i < n; i += 16) EACH(k, 8) to[i + k] = from[i + 2 * k], to[i + 8 + k] = from[i + 2 * k + 1];
}
