// Conversions, transposes and blocked layouts.
#include "common.h"

// The true division's bits. Two reciprocals bracket 1/s: where both products round alike, so does
// the quotient. Near a tie, and for NaN or a huge value, they differ, and the division decides.
typedef struct { V s, low, high; } Divisor;
INLINE Divisor divisor(float s) { return (Divisor){all(s), all(1 / s * (1 - 3e-7f)), all(1 / s * (1 + 3e-7f))}; }
INLINE void quotients(float *x, long step, Divisor d, I *q) {  // of four vectors
    V magic = all(0x1.8p23f);
    I doubt = {0};
    EACH(k, 4) {
        V a = fma(load(x + step * k), d.low, magic), b = fma(load(x + step * k), d.high, magic);
        doubt |= bits(a - b), q[k] = _mm256_sub_epi32(bits(a), bits(magic));
    }
    if (__builtin_expect(!_mm256_testz_si256(doubt, doubt), 0))
        EACH(k, 4) {
            V t = load(x + step * k) / d.s;
            q[k] = _mm256_cvtps_epi32(_mm256_min_ps(_mm256_and_ps(t, _mm256_cmp_ps(t, t, _CMP_ORD_Q)), all(127)));
        }
}
INLINE void quantize_run(float *x, int8_t *y, long n, Divisor d) {  // of at least 32
    I q[4];
    for (long i = 0; i < n - 32; i += 32) quotients(x + i, 8, d, q), istore(y + i, to_int8(q));
    quotients(x + n - 32, 8, d, q), istore(y + n - 32, to_int8(q));
}
void quantize(Job *j) { quantize_run(j->x, j->y, j->n, divisor(j->spare[0])); }

void to_halves(Job *j) {
    float *x = j->x;
    __m128i *y = j->y;
    long n = j->n / 8;
    for (; n >= 4; n -= 4, x += 32, y += 4) EACH(k, 4) y[k] = _mm256_cvtps_ph(load(x + 8 * k), 0);
    for (; n--; x += 8) *y++ = _mm256_cvtps_ph(load(x), 0);
}
void from_halves(Job *j) {
    __m128i *x = j->x;
    float *y = j->y;
    long n = j->n / 8;
    for (; n >= 4; n -= 4, x += 4, y += 32) EACH(k, 4) store(y + 8 * k, _mm256_cvtph_ps(x[k]));
    for (; n--; y += 8) store(y, _mm256_cvtph_ps(*x++));
}

INLINE void square(float *x, long from, float *y, long to) {
    EACH(half, 2) {
        V v[4];
        EACH(k, 4) v[k] = _mm256_loadu2_m128(x + (k + 4) * from + 4 * half, x + k * from + 4 * half);
        V a = _mm256_unpacklo_ps(v[0], v[1]), b = _mm256_unpackhi_ps(v[0], v[1]);
        V c = _mm256_unpacklo_ps(v[2], v[3]), d = _mm256_unpackhi_ps(v[2], v[3]);
        float *at = y + 4 * half * to;
        store(at, _mm256_shuffle_ps(a, c, 0x44)), store(at + to, _mm256_shuffle_ps(a, c, 0xEE));
        store(at + 2 * to, _mm256_shuffle_ps(b, d, 0x44)), store(at + 3 * to, _mm256_shuffle_ps(b, d, 0xEE));
    }
}
void transpose(Job *j) {  // n matrices of h × w
    float *x = j->x, *y = j->y;
    for (long n = j->n, h = j->h, w = j->w; n--; x += h * w, y += h * w)
        for (long band = 0; band < w; band += 16)
            for (long i = 0; i < h; i += 8)
                for (long k = band; k < MIN(band + 16, w); k += 8) {
                    long row = MIN(i, h - 8), column = MIN(k, w - 8);
                    square(x + row * w + column, w, y + column * h + row, h);
                }
}
void swap_runs(Job *j) {  // (n, c, h, w) to (n, h, c, w)
    float *x = j->x, *y = j->y;
    for (long n = j->n, c = j->c, h = j->h, w = j->w; n--; x += c * h * w, y += c * h * w)
        for (long a = 0; a < c; a++)
            for (long b = 0; b < h; b++)
                for (long k = 0; k < w; k += 16) EACH(i, 2) store(y + (b * c + a) * w + k + 8 * i, load(x + (a * h + b) * w + k + 8 * i));
}
void block_weights(Job *j) {  // hwio to OIhw16i16o
    for (long i = 0, outs = j->n, ins = j->c, taps = j->w; i < ins; i += 16)
        for (long t = 0; t < taps; t++)
            for (long o = 0; o < outs; o += 16) {
                float *y = (float *)j->y + ((o / 16 * (ins / 16) + i / 16) * taps + t) * 256, *x = (float *)j->x + (t * ins + i) * outs + o;
                EACH(k, 16) EACH(half, 2) store(y + 16 * k + 8 * half, load(x + k * outs + 8 * half));
            }
}

// ---- Both at once

void rgb_to_planes(Job *j) {  // bytes to float32
    uint8_t *x = j->x;
    float *y = j->y;
    I picks = _mm256_or_si256(_mm256_setr_epi32(0, 3, 6, 9, 4, 7, 10, 13), _mm256_set1_epi32(0x80808000));
    for (long n = j->n, w = j->w; n--; x += 3 * w, y += 3 * w)
        for (long i = 0; i < w; i += 8) {
            I v = _mm256_loadu2_m128i((void *)(x + 3 * i + 8), (void *)(x + 3 * i));
            EACH(c, 3) store(y + c * w + i, _mm256_cvtepi32_ps(_mm256_shuffle_epi8(v, _mm256_add_epi32(picks, _mm256_set1_epi32(c)))));
        }
}
void pack_hwio(Job *job) {  // to OIhw4i16o4i in int8
    Job j = *job;
    Divisor d = divisor(j.spare[0]);
    I quads = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15)), q[4];
    for (long t = 0, outs = j.n, ins = j.c, taps = j.w; t < taps; t++)
        for (long i = 0; i < ins; i += 4)
            for (long o = 0; o < outs; o += 8) {
                quotients((float *)j.x + (t * ins + i) * outs + o, outs, d, q);
                I packed = _mm256_packs_epi16(_mm256_packs_epi32(q[0], q[1]), _mm256_packs_epi32(q[2], q[3]));
                istore((int8_t *)j.y + ((o / 16 * (ins / 16) + i / 16) * taps + t) * 256 + i % 16 * 16 + o % 16 * 4, _mm256_shuffle_epi8(packed, quads));
            }
}
void pack_oihw(Job *job) {  // the same, for 2 to 16 taps. A block is quantized, then transposed twice
    Job j = *job;
    Divisor d = divisor(j.spare[0]);
    int8_t block[16][272], *y = j.y;
    for (long o = 0, taps = j.w; o < j.n; o += 16)
        for (long i = 0; i < j.c; i += 16, y += 256 * taps) {
            for (long r = 0; r < 16; r++) quantize_run((float *)j.x + ((o + r) * j.c + i) * taps, block[r], 16 * taps, d);
            for (long part = 0; part < 8; part++) {  // four inputs of eight outputs
                I quads[4][4];  // for each output, and each four taps
                EACH(r, 4) {
                    I v[4];
                    EACH(k, 4) {
                        int8_t *at = block[part % 2 * 8 + r] + (part / 2 * 4 + k) * taps;
                        v[k] = _mm256_loadu2_m128i((void *)(at + 4 * 272), (void *)at);
                    }
                    I a = _mm256_unpacklo_epi8(v[0], v[1]), b = _mm256_unpacklo_epi8(v[2], v[3]);
                    I c = _mm256_unpackhi_epi8(v[0], v[1]), e = _mm256_unpackhi_epi8(v[2], v[3]);
                    quads[r][0] = _mm256_unpacklo_epi16(a, b), quads[r][1] = _mm256_unpackhi_epi16(a, b);
                    quads[r][2] = _mm256_unpacklo_epi16(c, e), quads[r][3] = _mm256_unpackhi_epi16(c, e);
                }
                EACH(t, 4) if (4 * t < taps) {
                    I a = _mm256_unpacklo_epi32(quads[0][t], quads[1][t]), b = _mm256_unpacklo_epi32(quads[2][t], quads[3][t]);
                    I c = _mm256_unpackhi_epi32(quads[0][t], quads[1][t]), e = _mm256_unpackhi_epi32(quads[2][t], quads[3][t]);
                    I rows[4] = {_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b), _mm256_unpacklo_epi64(c, e), _mm256_unpackhi_epi64(c, e)};
                    EACH(k, 4) if (4 * t + k < taps) istore(y + (4 * t + k) * 256 + 32 * part, rows[k]);
                }
            }
        }
}
