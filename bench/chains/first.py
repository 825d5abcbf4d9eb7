"""Chains from models and image code.

Each gets NumPy and primnorm as arguments, so that a peer can pass its own versions. A line of
`CHAINS` is a chain and the shapes of its float32 arguments.
"""


def stem(np, pn, x, w, b, mean, var):
    y = pn.batch_norm(x, weight=w, bias=b, mean=mean, var=var, layout="nhwc")
    return pn.max_pool(np.maximum(y, 0), 3, 2, 1, layout="nhwc")


def transition(np, pn, x, w, b, mean, var):
    y = pn.batch_norm(x, weight=w, bias=b, mean=mean, var=var, layout="nchw")
    return pn.avg_pool(np.maximum(y, 0), 2, layout="nchw")


def squeeze(np, pn, x, w, b, mean, var):
    y = pn.batch_norm(x, weight=w, bias=b, mean=mean, var=var, layout="nhwc")
    return np.mean(y / (1 + np.exp(-y)), axis=(1, 2))


def response_norm(np, pn, x, gamma, beta):
    size = np.sqrt(np.sum(x * x, axis=(1, 2), keepdims=True))
    return gamma * (x * (size / (np.mean(size, axis=-1, keepdims=True) + 1e-6))) + beta + x


def gated_norm(np, pn, gate, up, w):
    return pn.quantize(pn.rms_norm(gate / (1 + np.exp(-gate)) * up, w), 0.05)


def modulated_norm(np, pn, x, branch, gate, scale, shift):
    h = x + gate * branch
    return pn.layer_norm(h) * (1 + scale) + shift, h


def rotary(np, pn, q, w, cos, sin):
    q = pn.rms_norm(q, w)
    half = q.shape[-1] // 2
    a, b = q[..., :half], q[..., half:]
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def capped_softmax(np, pn, scores, bias):
    return pn.softmax(30 * np.tanh(scores / 30) + bias)


def log_sum_exp(np, pn, logits):
    top = np.max(logits, axis=-1, keepdims=True)
    return top + np.log(np.sum(np.exp(logits - top), axis=-1, keepdims=True))


def divergence(np, pn, teacher, student):
    p, q = pn.log_softmax(teacher), pn.log_softmax(student)
    return np.sum(np.exp(p) * (p - q), axis=-1)


def unit_length(np, pn, x):
    return x / np.sqrt(np.sum(x * x, axis=-1, keepdims=True) + 1e-12)


def min_max(np, pn, x):
    low, high = np.min(x, axis=(2, 3), keepdims=True), np.max(x, axis=(2, 3), keepdims=True)
    return (x - low) / (high - low)


def top_hat(np, pn, x):
    return x - pn.max_pool(pn.min_pool(x, 5, 1, 2, layout="nchw"), 5, 1, 2, layout="nchw")


def vegetation(np, pn, red, infrared):
    return pn.avg_pool((infrared - red) / (infrared + red), 4, layout="nchw")


def similarity(np, pn, x, y):
    def blur(t):
        return pn.avg_pool(t, 7, 1, layout="nchw")

    mx, my = blur(x), blur(y)
    spread, together = blur(x * x + y * y) - mx * mx - my * my, blur(x * y) - mx * my
    index = (
        (2 * mx * my + 0.01)
        * (2 * together + 0.09)
        / ((mx * mx + my * my + 0.01) * (spread + 0.09))
    )
    return np.mean(index, axis=(1, 2, 3))


def both_sizes(chain, shapes, small, large):
    return [(chain, shapes(*small)), (chain, shapes(*large))]


# One size that fits L3, and one that does not.
CHAINS = [
    *both_sizes(stem, lambda n: [(n, 112, 112, 64), *[(64,)] * 4], [1], [32]),
    *both_sizes(transition, lambda n: [(n, 256, 56, 56), *[(256,)] * 4], [1], [32]),
    *both_sizes(squeeze, lambda n: [(n, 28, 28, 240), *[(240,)] * 4], [2], [128]),
    *both_sizes(response_norm, lambda n: [(n, 28, 28, 768), (768,), (768,)], [1], [32]),
    *both_sizes(gated_norm, lambda n: [(n, 4096), (n, 4096), (4096,)], [64], [4096]),
    *both_sizes(modulated_norm, lambda n: [*[(n, 256, 1152)] * 2, *[(n, 1, 1152)] * 3], [1], [32]),
    *both_sizes(rotary, lambda n: [(n, 32, 128), (128,), (n, 1, 64), (n, 1, 64)], [128], [4096]),
    *both_sizes(capped_softmax, lambda n: [(8, n, n), (n, n)], [256], [1536]),
    *both_sizes(log_sum_exp, lambda n: [(n, 32000)], [16], [1024]),
    *both_sizes(divergence, lambda n: [(n, 1000)] * 2, [256], [16384]),
    *both_sizes(unit_length, lambda n: [(n, 384)], [1000], [50000]),
    *both_sizes(min_max, lambda n: [(n, 3, 256, 256)], [2], [96]),
    *both_sizes(top_hat, lambda n: [(1, 1, n, n)], [600], [4096]),
    *both_sizes(vegetation, lambda n: [(1, 1, n, n)] * 2, [600], [4096]),
    *both_sizes(similarity, lambda h, w: [(1, 3, h, w)] * 2, [256, 256], [1080, 1920]),
]
