// Batch and group norm: one scale and one shift for each channel.
#include "common.h"

static void coefficients(Job *j, float *mean, float *var) {
    for (long c = 0; c < j->c; c++) {
        j->spare[c] = j->weight[c] / sqrtf(var[c] + EPS);
        j->spare[j->c + c] = j->bias[c] - mean[c] * j->spare[c];
    }
}
INLINE void scale_last(float *x, float *y, float *a, float *b, long pixels, long c, int relu) {
    for (long p = 0; p < pixels; p += 2) {  // two pixels share each load of the coefficients
        long first = p * c, second = MIN(p + 1, pixels - 1) * c;
        UNROLLED for (long k = 0; k < c; k += 8) {
            V s = load(a + k), t = load(b + k), u = fma(load(x + first + k), s, t), v = fma(load(x + second + k), s, t);
            if (relu) u = vmax(all(0), u), v = vmax(all(0), v);
            store(y + first + k, u), store(y + second + k, v);
        }
    }
}
void norm_last(Job *j) {
    coefficients(j, j->mean, j->var);
    if (j->relu) scale_last(j->x, j->y, j->spare, j->spare + j->c, j->n * j->w, j->c, 1);
    else scale_last(j->x, j->y, j->spare, j->spare + j->c, j->n * j->w, j->c, 0);
}
void norm_blocked(Job *j) {
    coefficients(j, j->mean, j->var);
    V floor = all(j->relu ? 0 : -INFINITY);
    for (long p = 0, length = j->w * 8; p < j->n * j->c / 8; p++) {
        V a = load(j->spare + p * 8 % j->c), b = load(j->spare + j->c + p * 8 % j->c);
        float *x = (float *)j->x + p * length, *y = (float *)j->y + p * length;
        UNROLLED for (long i = 0; i < length; i += 8) store(y + i, vmax(floor, fma(load(x + i), a, b)));
    }
}
void norm_planes(Job *j) {
    coefficients(j, j->mean, j->var);
    float *x = j->x, *y = j->y;
    for (long n = 0, w = j->w; n < j->n; n++)
        for (long c = 0; c < j->c; c++, x += w, y += w) {
            V a = all(j->spare[c]), b = all(j->spare[j->c + c]);
            for (long i = 0; i < w - 8; i += 8) store(y + i, fma(load(x + i), a, b));
            store(y + w - 8, fma(load(x + w - 8), a, b));
        }
}
void norm_planes_f16(Job *j) {
    coefficients(j, j->mean, j->var);
    __m128i *x = j->x, *y = j->y;
    for (long n = 0, w = j->w / 8; n < j->n; n++)
        for (long c = 0; c < j->c; c++, x += w, y += w) {
            V a = all(j->spare[c]), b = all(j->spare[j->c + c]);
            UNROLLED for (long i = 0; i < w; i++) y[i] = _mm256_cvtps_ph(fma(_mm256_cvtph_ps(x[i]), a, b), 0);
        }
}
void norm_last_bf16(Job *j) {
    coefficients(j, j->mean, j->var);
    long c = j->c;
    float *a = j->spare + 2 * c, *b = a + c;
    split(j->spare, a, 2 * c);
    uint16_t *x = j->x, *y = j->y;
    for (long p = j->n * j->w; p--; x += c, y += c)
        UNROLLED for (long k = 0; k < c; k += 16) {
            I v = iload(x + k);
            istore(y + k, paired(fma(even(v), load(a + k), load(b + k)), fma(odd(v), load(a + k + 8), load(b + k + 8))));
        }
}
void norm_last_int8(Job *j) {
    coefficients(j, j->mean, j->var);
    long c = j->c;
    float *a = j->spare, *b = a + c;
    int8_t *x = j->x, *y = j->y;
    for (long p = j->n * j->w; p--; x += c, y += c)
        for (long k = 0; k < c; k += 32) {
            I q[4];
            EACH(i, 4) q[i] = _mm256_cvtps_epi32(fma(from_int8(x + k + 8 * i), load(a + k + 8 * i), load(b + k + 8 * i)));
            istore(y + k, to_int8(q));
        }
}
void norm_planes_int8(Job *j) {
    coefficients(j, j->mean, j->var);
    int8_t *x = j->x, *y = j->y;
    for (long n = 0, w = j->w; n < j->n; n++)
        for (long c = 0; c < j->c; c++, x += w, y += w) {
            V a = all(j->spare[c]), b = all(j->spare[j->c + c]);
            for (long k = 0; k < w; k += 32) {
                long at = MIN(k, w - 32);
                I q[4];
                EACH(i, 4) q[i] = _mm256_cvtps_epi32(fma(from_int8(x + at + 8 * i), a, b));
                istore(y + at, to_int8(q));
            }
        }
}

// ---- Channels-last, with statistics

// Sums of u and of u * v for each channel: 16 pixels in registers, 256 in float32, then float64.
INLINE void sums_last(float *u, float *v, long pixels, long c, double *sums, float *recent) {
    for (long k = 0; k < 2 * c; k++) sums[k] = recent[k] = 0;
    for (long top = 0; top < pixels; top += 16) {
        long end = MIN(top + 16, pixels);
        for (long k = 0; k < c; k += 16) {
            V s[2], q[2];
            EACH(i, 2) s[i] = load(recent + k + 8 * i), q[i] = load(recent + c + k + 8 * i);
            for (long at = top * c + k; at < end * c; at += c)
                EACH(i, 2) s[i] += load(u + at + 8 * i), q[i] = fma(load(u + at + 8 * i), load(v + at + 8 * i), q[i]);
            EACH(i, 2) store(recent + k + 8 * i, s[i]), store(recent + c + k + 8 * i, q[i]);
        }
        if (end % 256 == 0 || end == pixels)
            for (long k = 0; k < 2 * c; k++) sums[k] += recent[k], recent[k] = 0;
    }
}
void train_last(Job *j) {  // j->k images, each with groups of j->s channels; batch norm is one image
    long c = j->c, pixels = j->n * j->w / j->k;
    float *mean = j->spare + 2 * c, *var = mean + c;
    double *sums = (double *)(var + c);
    for (long image = 0; image < j->k; image++) {
        float *x = (float *)j->x + image * pixels * c, *y = (float *)j->y + image * pixels * c;
        sums_last(x, x, pixels, c, sums, j->spare);
        for (long g = 0; g < c; g += j->s) {
            double s = 0, q = 0, share = 1.0 / (pixels * j->s);
            for (long k = g; k < g + j->s; k++) s += sums[k] * share, q += sums[c + k] * share;
            for (long k = g; k < g + j->s; k++) mean[k] = s, var[k] = q - s * s;
        }
        coefficients(j, mean, var);
        scale_last(x, y, j->spare, j->spare + c, pixels, c, 0);
    }
}
void backward_last(Job *j) {
    long c = j->c, pixels = j->n * j->w;
    float *x = j->x, *dy = j->dy, *y = j->y, *a = j->spare, *b = a + c, *d = b + c;
    double *sums = (double *)(d + c);
    sums_last(dy, x, pixels, c, sums, j->spare);
    for (long k = 0; k < c; k++) {
        float r = 1 / sqrtf(j->var[k] + EPS);
        a[k] = r * j->weight[k];
        b[k] = -a[k] * r * r * (sums[c + k] - j->mean[k] * sums[k]) / pixels;
        d[k] = -a[k] * sums[k] / pixels - b[k] * j->mean[k];
    }
    for (long p = 0; p < pixels; p += 2)
        for (long k = 0; k < c; k += 8)
            EACH(i, 2) {
                long at = MIN(p + i, pixels - 1) * c + k;
                store(y + at, fma(load(dy + at), load(a + k), fma(load(x + at), load(b + k), load(d + k))));
            }
}

// ---- Planar and blocked, with statistics. A channel or block is finished while it is in cache

// Adds to each lane's sums of u and of u * v over one run of at least 8 elements.
INLINE void sums_along(float *u, float *v, long length, V *sum, V *products) {
    V s[4] = {0}, q[4] = {0};
    long i = 0;
    for (; i + 32 <= length; i += 32)
        EACH(k, 4) s[k] += load(u + i + 8 * k), q[k] = fma(load(u + i + 8 * k), load(v + i + 8 * k), q[k]);
    for (; i + 8 <= length; i += 8) s[0] += load(u + i), q[0] = fma(load(u + i), load(v + i), q[0]);
    if (i < length) {
        V rest = _mm256_and_ps(load(u + length - 8), last_lanes(length - i));
        s[1] += rest, q[1] = fma(rest, load(v + length - 8), q[1]);
    }
    *sum += s[0] + s[1] + (s[2] + s[3]), *products += q[0] + q[1] + (q[2] + q[3]);
}
INLINE void scale_along(float *x, float *y, long length, V a, V b) {
    UNROLLED for (long i = 0; i < length - 8; i += 8) store(y + i, fma(load(x + i), a, b));
    store(y + length - 8, fma(load(x + length - 8), a, b));
}
// A block has 8 channels, a lane for each, or 1 in all lanes.
INLINE V of_block(float *values, int block) { return block == 8 ? load(values) : all(*values); }
INLINE V block_total(V v, int block) { return block == 8 ? v : all(total(v)); }

INLINE void train_along(Job j, int block) {
    long length = j.w * block, image = j.c * j.w;
    for (long c = 0; c < j.c; c += block) {
        float *x = (float *)j.x + c * j.w, *y = (float *)j.y + c * j.w, share = 1.f / (j.n * j.w);
        V s = {0}, q = {0};
        for (long n = 0; n < j.n; n++) sums_along(x + n * image, x + n * image, length, &s, &q);
        V mean = block_total(s, block) * share, var = block_total(q, block) * share - mean * mean;
        V a = of_block(j.weight + c, block) / _mm256_sqrt_ps(var + EPS), b = of_block(j.bias + c, block) - mean * a;
        for (long n = 0; n < j.n; n++) scale_along(x + n * image, y + n * image, length, a, b);
    }
}
INLINE void backward_along(Job j, int block) {
    long length = j.w * block, image = j.c * j.w;
    for (long c = 0; c < j.c; c += block) {
        float *x = (float *)j.x + c * j.w, *dy = j.dy + c * j.w, *y = (float *)j.y + c * j.w, share = 1.f / (j.n * j.w);
        V s = {0}, q = {0}, mean = of_block(j.mean + c, block), r = 1 / _mm256_sqrt_ps(of_block(j.var + c, block) + EPS);
        for (long n = 0; n < j.n; n++) sums_along(dy + n * image, x + n * image, length, &s, &q);
        s = block_total(s, block), q = block_total(q, block);
        V a = r * of_block(j.weight + c, block), b = -a * r * r * (q - mean * s) * share, d = -a * s * share - b * mean;
        for (long n = 0; n < j.n; n++, x += image, dy += image, y += image) {
            UNROLLED for (long i = 0; i < length - 8; i += 8) store(y + i, fma(load(dy + i), a, fma(load(x + i), b, d)));
            store(y + length - 8, fma(load(dy + length - 8), a, fma(load(x + length - 8), b, d)));
        }
    }
}
void train_planes(Job *j) { train_along(*j, 1); }
void train_blocked(Job *j) { train_along(*j, 8); }
void backward_planes(Job *j) { backward_along(*j, 1); }
void backward_blocked(Job *j) { backward_along(*j, 8); }
void group_planes(Job *job) {  // groups of j.s channels
    Job j = *job;
    float *x = j.x, *y = j.y, share = 1.f / (j.s * j.w);
    for (long n = 0; n < j.n; n++)
        for (long g = 0; g < j.c; g += j.s) {
            V s = {0}, q = {0};
            sums_along(x, x, j.s * j.w, &s, &q);
            float mean = total(s) * share, r = 1 / sqrtf(total(q) * share - mean * mean + EPS);
            for (long c = g; c < g + j.s; c++, x += j.w, y += j.w)
                scale_along(x, y, j.w, all(r * j.weight[c]), all(j.bias[c] - mean * r * j.weight[c]));
        }
}
