"""Chains that no tuning has seen. See `first.py` for their form."""

from bench.chains.first import both_sizes


def focal_loss(np, pn, logits, labels):
    p = 1 / (1 + np.exp(-logits))
    hit = np.where(labels > 1, p, 1 - p)
    return np.mean(-((1 - hit) ** 2) * np.log(hit + 1e-7), axis=-1)


def cosine_similarity(np, pn, a, b):
    lengths = np.sqrt(np.sum(a * a, axis=-1)) * np.sqrt(np.sum(b * b, axis=-1))
    return np.sum(a * b, axis=-1) / np.maximum(lengths, 1e-8)


def lstm_cell(np, pn, gates, cell, bias):
    z, n = gates + bias, cell.shape[-1]
    i, f, o = (1 / (1 + np.exp(-z[:, k * n : (k + 1) * n])) for k in range(3))
    cell = f * cell + i * np.tanh(z[:, 3 * n :])
    return o * np.tanh(cell), cell


def guided_step(np, pn, latents, unconditional, conditional, noise):
    guess = unconditional + 7.5 * (conditional - unconditional)
    clean = np.clip((latents - 0.6 * guess) / 0.8, -3, 3)
    return 0.9 * clean + 0.4 * guess + 0.1 * noise


def standardized_columns(np, pn, table):
    return (table - np.mean(table, axis=0)) / np.sqrt(np.var(table, axis=0) + 1e-6)


def excitation(np, pn, x, shortcut, gain):
    gate = 1 / (1 + np.exp(-np.mean(x, axis=(2, 3), keepdims=True) * gain))
    return np.maximum(x * gate + shortcut, 0)


def log_spectrum(np, pn, real, imaginary):
    level = np.log(np.maximum(real * real + imaginary * imaginary, 1e-10))
    return (level - np.max(level, axis=(1, 2), keepdims=True) + 4) / 4


def dice_score(np, pn, logits, masks):
    p = 1 / (1 + np.exp(-logits))
    return 2 * np.sum(p * masks, axis=(2, 3)) / (np.sum(p + masks, axis=(2, 3)) + 1)


def unsharp_mask(np, pn, photo):
    return np.clip(photo + 1.5 * (photo - pn.max_pool(photo, 3, 1, 1, layout="nhwc")), 0, 2)


def diffusion_step(np, pn, u):
    middle = u[1:-1, 1:-1]
    return middle + 0.2 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * middle)


CHAINS = [
    *both_sizes(focal_loss, lambda n: [(n, 910)] * 2, [300], [18000]),
    *both_sizes(cosine_similarity, lambda n: [(n, 512)] * 2, [700], [36000]),
    *both_sizes(lstm_cell, lambda n: [(n, 2600), (n, 650), (2600,)], [96], [8000]),
    *both_sizes(guided_step, lambda n: [(n, 4, 96, 96)] * 4, [4], [220]),
    *both_sizes(standardized_columns, lambda n: [(n, 300)], [1800], [80000]),
    *both_sizes(excitation, lambda n: [*[(n, 144, 38, 38)] * 2, (144, 1, 1)], [2], [80]),
    *both_sizes(log_spectrum, lambda n: [(n, 201, 750)] * 2, [2], [100]),
    *both_sizes(dice_score, lambda n: [(n, 5, 180, 180)] * 2, [2], [110]),
    *both_sizes(unsharp_mask, lambda h, w: [(1, h, w, 3)], [300, 400], [2000, 3000]),
    *both_sizes(diffusion_step, lambda n: [(n, n)], [650], [4600]),
]
