// Channels-last pools. A maximum's window at a border repeats its nearest pixel.
#include "common.h"

INLINE void max_last(Job j, int bytes, int k) {
    long c = j.c * bytes, high = (j.h + 2 * j.p - k) / j.s + 1, wide = (j.w + 2 * j.p - k) / j.s + 1;
    char *y = j.y;
    for (long n = 0; n < j.n; n++)
        for (long h = 0; h < high; h++) {
            char *row[k];
            EACH(a, k) row[a] = (char *)j.x + (n * j.h + MIN(MAX(h * j.s - j.p + a, 0), j.h - 1)) * j.w * c;
            for (long w = 0; w < wide; w++, y += c) {
                long column[k];
                EACH(b, k) column[b] = MIN(MAX(w * j.s - j.p + b, 0), j.w - 1) * c;
                for (long i = 0; i < c; i += 32) {
                    I m[k], nan = {0};
                    EACH(a, k) {
                        m[a] = iload(row[a] + column[0] + i);
                        EACH(b, k - 1) {
                            I v = iload(row[a] + column[b + 1] + i);
                            if (bytes == 4) nan |= bits(_mm256_cmp_ps(real(m[a]), real(v), _CMP_UNORD_Q));
                            m[a] = bytes == 4 ? bits(vmax(real(m[a]), real(v))) : _mm256_max_epi8(m[a], v);
                        }
                        m[0] = bytes == 4 ? bits(vmax(real(m[0]), real(m[a]))) : _mm256_max_epi8(m[0], m[a]);
                    }
                    istore(y + i, m[0] | nan);
                }
            }
        }
}
void max_last_f32(Job *j) { j->k == 2 ? max_last(*j, 4, 2) : max_last(*j, 4, 3); }
void max_last_int8(Job *j) { j->k == 2 ? max_last(*j, 1, 2) : max_last(*j, 1, 3); }
INLINE void max_backward(Job j, int k) {  // x has the winning taps, a byte for each
    long c = j.c, high = (j.h + 2 * j.p - k) / j.s + 1, wide = (j.w + 2 * j.p - k) / j.s + 1;
    uint8_t *taps = j.x;
    float *dy = j.dy, *dx = j.y;
    for (long n = 0; n < j.n; n++, dx += j.h * j.w * c) {
        long zeroed = 0;  // rows, each just before its first window
        for (long h = 0; h < high; h++) {
            long top = h * j.s - j.p, needed = h == high - 1 ? j.h : MIN(top + k, j.h);
            memset(dx + zeroed * j.w * c, 0, (needed - zeroed) * j.w * c * 4), zeroed = needed;
            for (long w = 0; w < wide; w++, taps += c, dy += c) {
                float *row[k];
                long column[k];
                EACH(a, k) row[a] = dx + MIN(MAX(top + a, 0), j.h - 1) * j.w * c;
                EACH(b, k) column[b] = MIN(MAX(w * j.s - j.p + b, 0), j.w - 1) * c;
                for (long i = 0; i < c; i += 8) {
                    I tap = _mm256_cvtepu8_epi32(_mm_loadl_epi64((void *)(taps + i)));
                    V g = load(dy + i);
                    EACH(a, k) EACH(b, k) {
                        float *at = row[a] + column[b] + i;
                        store(at, load(at) + _mm256_and_ps(g, real(_mm256_cmpeq_epi32(tap, _mm256_set1_epi32(a * k + b)))));
                    }
                }
            }
        }
    }
}
void max_last_backward(Job *j) { j->k == 2 ? max_backward(*j, 2) : max_backward(*j, 3); }

void global_average(Job *j) {
    for (long n = 0, c = j->c, pixels = j->h * j->w; n < j->n; n++)
        for (long k = 0; k < c; k += 64) {
            V s[8] = {0};
            for (long p = 0; p < pixels; p++) EACH(i, 8) s[i] += load((float *)j->x + (n * pixels + p) * c + k + 8 * i);
            EACH(i, 8) store((float *)j->y + n * c + k + 8 * i, s[i] * (1.f / pixels));
        }
}
void halve_bytes(Job *j) {  // the 2×2 mean of grey or RGBA bytes, rounded to even
    I pairs = _mm256_broadcastsi128_si256(j->c == 1 ? _mm_setr_epi8(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)
                                                    : _mm_setr_epi8(0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15));
    I ones = _mm256_set1_epi8(1), one = _mm256_set1_epi16(1);
    uint8_t *x = j->x, *y = j->y;
    for (long h = j->n * j->h / 2, pitch = j->w * j->c; h--; x += 2 * pitch, y += pitch / 2)
        for (long i = 0; i < pitch; i += 64) {
            I s[2] = {0};
            EACH(k, 2) {
                EACH(r, 2) s[k] = _mm256_add_epi16(s[k], _mm256_maddubs_epi16(_mm256_shuffle_epi8(iload(x + r * pitch + i + 32 * k), pairs), ones));
                s[k] = _mm256_srli_epi16(_mm256_add_epi16(_mm256_add_epi16(s[k], one), _mm256_srli_epi16(s[k], 2) & one), 2);
            }
            istore(y + i / 2, _mm256_permute4x64_epi64(_mm256_packus_epi16(s[0], s[1]), 0xD8));
        }
}

void halve_rgb(Job *j) {  // each half of a vector takes four pixels, from the start or the end of 16 bytes
#define PAIRS(at) _mm256_broadcastsi128_si256(_mm_setr_epi8(at, at + 3, at + 1, at + 4, at + 2, at + 5, at + 6, at + 9, at + 7, at + 10, at + 8, at + 11, -1, -1, -1, -1))
    I pairs[2] = {PAIRS(0), PAIRS(4)}, ones = _mm256_set1_epi8(1), one = _mm256_set1_epi16(1);
    I close_up = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 2, 3, 4, 5, 8, 9, 10, 11, 12, 13, -1, -1, -1, -1));
    uint8_t *x = j->x, *y = j->y;
    for (long h = j->n * j->h / 2, pitch = j->w * 3; h--; x += 2 * pitch, y += pitch / 2)
        for (long i = 0; i < pitch; i += 48) {
            I s[2] = {0};
            EACH(k, 2) {
                EACH(r, 2) {
                    uint8_t *at = x + r * pitch + i + 8 * k;
                    I v = _mm256_loadu2_m128i((void *)(at + 24), (void *)at);
                    s[k] = _mm256_add_epi16(s[k], _mm256_maddubs_epi16(_mm256_shuffle_epi8(v, pairs[k]), ones));
                }
                s[k] = _mm256_srli_epi16(_mm256_add_epi16(_mm256_add_epi16(s[k], one), _mm256_srli_epi16(s[k], 2) & one), 2);
            }
            I v = _mm256_shuffle_epi8(_mm256_packus_epi16(s[0], s[1]), close_up);
            v = _mm256_permutevar8x32_epi32(v, _mm256_setr_epi32(0, 1, 2, 4, 5, 6, 0, 0));
            _mm_storeu_si128((void *)(y + i / 2), _mm256_castsi256_si128(v));
            _mm_storel_epi64((void *)(y + i / 2 + 16), _mm256_extracti128_si256(v, 1));
        }
}

// The mean of k × k bytes, with zeros around the picture. The change from one row of windows to the
// next fits 16 bits, and is summed along the row by fives.
void box_bytes(Job *job) {
    Job j = *job;
    long c = j.c, pitch = j.w * c, room = pitch + (j.k + 8) * c + 128;
    int32_t *sums = (int32_t *)j.spare;
    int16_t *change = (int16_t *)(sums + room), *fives = change + room;
    uint8_t *x = j.x, *y = j.y, *zeros = (uint8_t *)(fives + room);
    V share = all(1.f / (j.k * j.k));
    for (long n = 0; n < j.n; n++, x += j.h * pitch, y += j.h * pitch) {
        memset(sums, 0, 9 * room);
        for (long h = -j.p; h < j.h; h++) {
            uint8_t *in = h + j.p < j.h ? x + (h + j.p) * pitch : zeros, *out = h > j.p ? x + (h - j.p - 1) * pitch : zeros;
#define WIDE(p) _mm256_cvtepu8_epi16(_mm_loadu_si128((void *)(p)))
            UNROLLED for (long i = 0; i < pitch; i += 16) istore(change + j.p * c + i, _mm256_sub_epi16(WIDE(in + i), WIDE(out + i)));
            for (long i = 0; i < pitch + j.k * c; i += 16) {
                I s = iload(change + i);
                EACH(t, 4) s = _mm256_add_epi16(s, iload(change + i + (t + 1) * c));
                istore(fives + i, s);
            }
            for (long i = 0; i < pitch; i += 32) {
                I s[2] = {0}, q[4];
                long t = 0;
                for (; t + 5 <= j.k; t += 5) EACH(k, 2) s[k] = _mm256_add_epi16(s[k], iload(fives + i + t * c + 16 * k));
                for (; t < j.k; t++) EACH(k, 2) s[k] = _mm256_add_epi16(s[k], iload(change + i + t * c + 16 * k));
                EACH(k, 4) {  // even and odd elements stay apart
                    I part = _mm256_srai_epi32(k % 2 ? s[k / 2] : _mm256_slli_epi32(s[k / 2], 16), 16);
                    I sum = _mm256_add_epi32(iload(sums + i + 8 * k), part);
                    istore(sums + i + 8 * k, sum), q[k] = _mm256_cvtps_epi32(_mm256_cvtepi32_ps(sum) * share);
                }
                I bytes = _mm256_packus_epi16(q[0] | _mm256_slli_epi32(q[1], 16), q[2] | _mm256_slli_epi32(q[3], 16));
                if (h >= 0) istore(y + h * pitch + i, _mm256_permute4x64_epi64(bytes, 0xD8));
            }
        }
    }
}
