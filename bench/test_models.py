"""The models match Hugging Face transformers, and gain from primnorm without paying elsewhere."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable

import numpy as np
import pytest

from bench.models.ops import LIBRARIES, MATMULS, NORMS_AND_POOLS, Ops
from bench.race import worker

gpt2 = pytest.importorskip("bench.models.gpt2")
resnet = pytest.importorskip("bench.models.resnet")
PHOTO = getattr(pytest.importorskip("skimage.data"), resnet.PHOTO)()
# The two sides run the very same matmuls, so "no slower" has to leave room for noise.
MATMUL_NOISE = 1.05


def transformers_logits(auto_class, name, batch):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = getattr(transformers, auto_class).from_pretrained(name)
    with torch.no_grad():
        return model(torch.tensor(batch)).logits[0].numpy()


@pytest.mark.parametrize("library", LIBRARIES)
def test_gpt2_matches_transformers(library):
    model = gpt2.GPT2(Ops(library))
    tokens = model.encode(gpt2.SENTENCE)
    expected = transformers_logits("AutoModelForCausalLM", gpt2.NAME, [tokens])
    np.testing.assert_allclose(model.logits(tokens), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("library", LIBRARIES)
def test_resnet_matches_transformers(library):
    model = resnet.ResNet50(Ops(library))
    crop = model.crop(PHOTO)
    pixels = (crop / 255 - model.preprocessing["image_mean"]) / model.preprocessing["image_std"]
    batch = pixels.transpose(2, 0, 1)[None].astype(np.float32)
    expected = transformers_logits("AutoModelForImageClassification", resnet.NAME, batch)
    np.testing.assert_allclose(model.logits(crop), expected, rtol=0, atol=1e-3)
    assert "cat" in model.label(PHOTO)


@functools.cache
def forward_pass(library: str, case: str) -> tuple[Ops, Callable[[], object]]:
    ops = Ops(library)
    if case == "resnet":
        network = resnet.ResNet50(ops)
        return ops, functools.partial(network.logits, network.crop(PHOTO))
    model = gpt2.GPT2(ops)
    sentence = model.encode(gpt2.SENTENCE)
    tokens = sentence if case == "gpt2-sentence" else np.resize(sentence, 128).tolist()
    return ops, functools.partial(model.logits, tokens)


def profile(library: str, case: str) -> dict[str, float]:
    """The seconds that one forward pass spends in each kind of operation."""
    ops, forward = forward_pass(library, case)
    ops.seconds.clear()
    forward()
    return dict(ops.seconds)


@pytest.fixture(scope="module", params=["gpt2-sentence", "gpt2-128-tokens", "resnet"])
def time_ratios(request, timed):
    """The case, and by kind of operation the time with primnorm over that with NumPy formulas."""
    with worker.field(LIBRARIES) as field:
        passes = [
            {library: field[library].call(profile, library, request.param) for library in field}
            for _ in range(16 if timed else 2)
        ][1:]  # the first one compiles
    return request.param, {
        kind: statistics.median(p["primnorm"][kind] / p["numpy"][kind] for p in passes)
        for kind in (NORMS_AND_POOLS, MATMULS)
    }


def test_norms_and_pools_take_less_time(time_ratios, target):
    case, ratios = time_ratios
    target.at_least(5, 1 / ratios[NORMS_AND_POOLS], f"{case}: norms and pools, speedup over NumPy")


def test_matmuls_are_no_slower(time_ratios, target):
    case, ratios = time_ratios
    target.at_most(MATMUL_NOISE, ratios[MATMULS], f"{case}: matmul time with primnorm over without")
