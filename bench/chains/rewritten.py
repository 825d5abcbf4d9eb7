"""Chains as they are best written without `fuse`: with post-ops, and calls that do several jobs."""

import numpy as np

import primnorm as pn
from primnorm import post

_SCALE = pn.Quant(0.05, dtype="int8")


def stem(x, w, b, mean, var):
    y = pn.batch_norm(x, weight=w, bias=b, mean=mean, var=var, layout="nhwc")
    return pn.max_pool(y, 3, 2, 1, layout="nhwc", post_ops="relu")


def transition(x, w, b, mean, var):
    y = pn.batch_norm(x, weight=w, bias=b, mean=mean, var=var, layout="nchw", post_ops="relu")
    return pn.avg_pool(y, 2, layout="nchw")


def squeeze(x, w, b, mean, var):
    y = pn.batch_norm(x, weight=w, bias=b, mean=mean, var=var, layout="nhwc", post_ops="silu")
    return pn.adaptive_avg_pool(y, 1, layout="nhwc")[:, 0, 0]


def response_norm(x, gamma, beta):
    size = pn.lp_pool(x, 2, x.shape[1:3], layout="nhwc")
    factor = gamma * size / (size.mean(-1, keepdims=True) + 1e-6) + 1
    return pn.apply(x, [post.mul(factor), post.add(beta)])


def gated_norm(gate, up, w):
    return pn.rms_norm(pn.apply(gate, ["silu", post.mul(up)]), w, dst_quant=_SCALE)


def modulated_norm(x, branch, gate, scale, shift):
    h = pn.apply(branch, [post.mul(gate), post.add(x)])
    return pn.layer_norm(h, post_ops=[post.mul(1 + scale), post.add(shift)]), h


def _turned(t, partner, cos, signed_sin):
    return t * cos + partner * signed_sin


def rotary(q, w, cos, sin):
    halves = pn.rms_norm(q, w).reshape(*q.shape[:-1], 2, -1)
    angles = cos[:, :, None], np.stack([-sin, sin], 2)
    return pn.apply(halves, post.custom(_turned, halves[:, :, ::-1], *angles)).reshape(q.shape)


def capped_softmax(scores, bias):
    capped = pn.apply(scores, post.custom(lambda t, v: 30 * np.tanh(t / 30) + v, bias))
    return pn.softmax(capped, out=capped)


def unit_length(x):
    width = x.shape[-1]
    return pn.rms_norm(x, eps=1e-12 / width, post_ops=post.mul(width**-0.5))


def min_max(x):
    low, high = (each[..., None, None] for each in pn.extrema(x, (2, 3)))
    return pn.apply(x, [post.sub(low), post.div(high - low)])


def top_hat(x):
    eroded = pn.min_pool(x, 5, 1, 2, layout="nchw")
    return pn.max_pool(eroded, 5, 1, 2, layout="nchw", post_ops=post.custom(lambda t, v: v - t, x))


def vegetation(red, infrared):
    index = pn.apply(infrared, post.custom(lambda t, v: (t - v) / (t + v), red))
    return pn.avg_pool(index, 4, layout="nchw")


def biased_gelu(x, bias):
    return pn.apply(x, [post.add(bias), post.gelu("tanh")])


def masked_attention(scores, allowed):
    return pn.softmax(scores, scale=0.125, mask=allowed > 0.5)


def grouped_silu(x, weight, bias):
    return pn.group_norm(x, 32, weight, bias, layout="nchw", post_ops="silu")
