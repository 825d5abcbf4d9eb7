// Layer norm, RMS norm and softmax. Up to eight rows take their square roots or divisions together.
#include "common.h"

INLINE void rows(Job *j, int centered, int bf16) {
    long c = j->c, group = MAX(1, MIN(8, 4096 / c));
    float *w = bf16 ? j->spare : j->weight, *b = bf16 ? j->spare + c : j->bias;
    if (bf16) split(j->weight, w, c), split(j->bias, b, c);
    for (long top = 0; top < j->n; top += group) {
        long count = MIN(group, j->n - top);
        V sums[8] = {0}, squares[8] = {0};
#define PAIR(at) \
    V v[2]; \
    if (bf16) v[0] = even(iload((uint16_t *)j->x + (at))), v[1] = odd(iload((uint16_t *)j->x + (at))); \
    else v[0] = load((float *)j->x + (at)), v[1] = load((float *)j->x + (at) + 8);
        for (long r = 0; r < count; r++) {
            V s[4] = {0}, q[4] = {0};
            for (long k = (top + r) * c; k < (top + r + 1) * c; k += 32)
                EACH(half, 2) {
                    PAIR(k + 16 * half)
                    EACH(i, 2) s[2 * half + i] += v[i], q[2 * half + i] = fma(v[i], v[i], q[2 * half + i]);
                }
            if (centered) sums[r] = s[0] + s[1] + (s[2] + s[3]);
            squares[r] = q[0] + q[1] + (q[2] + q[3]);
        }
        V mean = totals(sums) * (1.f / c);
        V scale = 1 / _mm256_sqrt_ps(totals(squares) * (1.f / c) - mean * mean + EPS), shift = -mean * scale;
        for (long r = 0; r < count; r++) {
            V a = all(scale[r]), t = all(shift[r]);
            void *y = j->y;
            UNROLLED for (long k = 0, at = (top + r) * c; k < c; k += 16) {
                PAIR(at + k)
                if (centered) EACH(i, 2) v[i] = fma(fma(v[i], a, t), load(w + k + 8 * i), load(b + k + 8 * i));
                else EACH(i, 2) v[i] *= a * load(w + k + 8 * i);
                if (bf16) istore((uint16_t *)y + at + k, paired(v[0], v[1]));
                else EACH(i, 2) store((float *)y + at + k + 8 * i, v[i]);
            }
        }
    }
}
#define ROWS(name, centered, bf16) void name(Job *job) { Job j = *job; rows(&j, centered, bf16); }
ROWS(layer_norm, 1, 0) ROWS(rms_norm, 0, 0) ROWS(layer_norm_bf16, 1, 1) ROWS(rms_norm_bf16, 0, 1)

void layer_norm_backward(Job *job) {  // dweight and dbias go to the spare memory
    Job j = *job;
    float *x = j.x, *dy = j.dy, *y = j.y, *dweight = j.spare, *dbias = dweight + j.c;
    memset(dweight, 0, 8 * j.c);
    for (long row = 0; row < j.n; row++, x += j.c, dy += j.c, y += j.c) {
        float r = 1 / sqrtf(j.var[row] + EPS), shift = -j.mean[row] * r;
        V s[2] = {0}, q[2] = {0};
        for (long k = 0; k < j.c; k += 16)
            EACH(i, 2) {
                long at = k + 8 * i;
                V g = load(dy + at), normalized = fma(load(x + at), all(r), all(shift)), u = g * load(j.weight + at);
                s[i] += u, q[i] = fma(u, normalized, q[i]);
                store(dbias + at, load(dbias + at) + g), store(dweight + at, fma(g, normalized, load(dweight + at)));
            }
        float slope = -r * total(q[0] + q[1]) / j.c;
        V b = all(slope * r), d = all(slope * shift - r * total(s[0] + s[1]) / j.c);
        UNROLLED for (long k = 0; k < j.c; k += 8) store(y + k, fma(load(dy + k) * load(j.weight + k), all(r), fma(load(x + k), b, d)));
    }
}

INLINE V exp_of_negative(V t) {
    V magic = all(0x1.8p23f + 127), shifted = fma(t = vmax(all(-87), t), all(1.44269504f), magic), n = shifted - magic;
    V r = fma(n, all(2.12194440e-4f), fma(n, all(-0.693359375f), t));
    V p = fma(fma(fma(fma(r, all(8.2892906e-3f), all(4.1897822e-2f)), r, all(0.16667652f)), r, all(0.49999151f)), r, all(0.9999997f));
    return fma(p, r, all(1)) * real(_mm256_slli_epi32(bits(shifted), 23));
}
void softmax(Job *job) {  // of rows of at least 8. Eight go through each pass together
    Job j = *job;
    long c = j.c, last = c - 8;
    V fresh = last_lanes((c - 1) % 8 + 1);  // the last vector overlaps the one before it
    for (long top = 0; top < j.n; top += 8) {
        long count = MIN(8, j.n - top);
        float *x = (float *)j.x + top * c, *y = (float *)j.y + top * c, peaks[8];
        V sums[8] = {0};
        for (long r = 0; r < count; r++) {
            V m = load(x + r * c + last);
            for (long k = 0; k < last; k += 8) m = vmax(m, load(x + r * c + k));
            peaks[r] = largest(m);
        }
        for (long r = 0; r < count; r++) {
            V e, s = {0};
            for (long k = 0; k < last; k += 8) store(y + r * c + k, e = exp_of_negative(load(x + r * c + k) - peaks[r])), s += e;
            store(y + r * c + last, e = exp_of_negative(load(x + r * c + last) - peaks[r]));
            sums[r] = s + _mm256_and_ps(e, fresh);
        }
        V scale = 1 / totals(sums);
        for (long r = 0; r < count; r++) {
            V end = load(y + r * c + last) * scale[r];
            for (long k = 0; k < last; k += 8) store(y + r * c + k, load(y + r * c + k) * scale[r]);
            store(y + r * c + last, end);
        }
    }
}
