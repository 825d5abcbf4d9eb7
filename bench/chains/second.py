"""Chains from training loops, encoders and photo editing. See `first.py` for their form."""

from bench.chains.first import both_sizes


def biased_gelu(np, pn, x, bias):
    u = x + bias
    return 0.5 * u * (1 + np.tanh(0.7978845608 * (u + 0.044715 * u * u * u)))


def masked_attention(np, pn, scores, allowed):
    scores = np.where(allowed > 0.5, scores * 0.125, -1e9)
    weights = np.exp(scores - np.max(scores, axis=-1, keepdims=True))
    return weights / np.sum(weights, axis=-1, keepdims=True)


def cross_entropy(np, pn, logits, targets):
    shifted = logits - np.max(logits, axis=-1, keepdims=True)
    log_p = shifted - np.log(np.sum(np.exp(shifted), axis=-1, keepdims=True))
    return (np.exp(log_p) - targets) / len(logits), -np.mean(np.sum(targets * log_p, axis=-1))


def adam(np, pn, p, g, m, v):
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    return p - 1e-3 * (m / 0.19) / (np.sqrt(v / 0.002) + 1e-8), m, v


def mean_pooling(np, pn, hidden, mask):
    pooled = np.sum(hidden * mask[..., None], axis=1) / np.sum(mask, axis=1, keepdims=True)
    return pooled / np.sqrt(np.sum(pooled * pooled, axis=-1, keepdims=True))


def norm_gradient(np, pn, dy, normalized, inverse_std, weight):
    g = dy * weight
    along = normalized * np.mean(g * normalized, axis=-1, keepdims=True)
    dx = (g - np.mean(g, axis=-1, keepdims=True) - along) * inverse_std
    return dx, np.sum(dy * normalized, axis=0), np.sum(dy, axis=0)


def grouped_silu(np, pn, x, weight, bias):
    groups = x.reshape(len(x), 32, -1)
    centered = groups - np.mean(groups, axis=-1, keepdims=True)
    variance = np.mean(centered * centered, axis=-1, keepdims=True)
    y = (centered / np.sqrt(variance + 1e-5)).reshape(x.shape)
    y = y * weight[:, None, None] + bias[:, None, None]
    return y / (1 + np.exp(-y))


def luminance(np, pn, photo):
    return (0.2126 * photo[..., 0] + 0.7152 * photo[..., 1] + 0.0722 * photo[..., 2]) ** 0.4545


def composite(np, pn, front, back, alpha, tint):
    return np.clip(front * tint * alpha[..., None] + back * (1 - alpha[..., None]), 0, 1.5)


def edges(np, pn, grey):
    down, across = grey[2:, 1:-1] - grey[:-2, 1:-1], grey[1:-1, 2:] - grey[1:-1, :-2]
    strength = np.sqrt(down * down + across * across)
    return np.where(strength > 0.2, strength, 0.0)


CHAINS = [
    *both_sizes(biased_gelu, lambda n: [(n, 3072), (3072,)], [128], [8192]),
    *both_sizes(masked_attention, lambda n: [(12, n, n), (n, n)], [200], [1300]),
    *both_sizes(cross_entropy, lambda n: [(n, 5000)] * 2, [64], [4096]),
    *both_sizes(adam, lambda n: [(n, 768)] * 4, [256], [12288]),
    *both_sizes(mean_pooling, lambda n: [(n, 128, 384), (n, 128)], [12], [512]),
    *both_sizes(norm_gradient, lambda n: [(n, 768), (n, 768), (n, 1), (768,)], [400], [24000]),
    *both_sizes(grouped_silu, lambda n: [(n, 320, 48, 48), (320,), (320,)], [1], [32]),
    *both_sizes(luminance, lambda h, w: [(h, w, 3)], [360, 640], [2160, 3840]),
    *both_sizes(
        composite, lambda h, w: [(h, w, 3), (h, w, 3), (h, w), (3,)], [270, 480], [2160, 3840]
    ),
    *both_sizes(edges, lambda n: [(n, n)], [700], [5000]),
]
