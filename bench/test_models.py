"""The models match Hugging Face transformers, and gain from primnorm without paying elsewhere."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable

import numpy as np
import pytest

from bench.models.ops import LIBRARIES, MATMULS, NORMS_AND_POOLS, Ops
from bench.race import worker

gpt2 = pytest.importorskip("bench.models.gpt2")
smollm2 = pytest.importorskip("bench.models.smollm2")
resnet = pytest.importorskip("bench.models.resnet")
PHOTO = getattr(pytest.importorskip("skimage.data"), resnet.PHOTO)()
# The two sides run the very same matmuls, so "no slower" has to leave room for noise.
MATMUL_NOISE = 1.05


def transformers_logits(auto_class, name, batch):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = getattr(transformers, auto_class).from_pretrained(name).float()
    with torch.no_grad():
        return model(torch.tensor(batch)).logits[0].numpy()


@pytest.mark.parametrize("library", LIBRARIES)
def test_gpt2_matches_transformers(library):
    model = gpt2.GPT2(Ops(library))
    tokens = model.encode(gpt2.SENTENCE)
    expected = transformers_logits("AutoModelForCausalLM", gpt2.NAME, [tokens])
    np.testing.assert_allclose(model.logits(tokens), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("library", LIBRARIES)
def test_smollm2_matches_transformers(library):
    model = smollm2.SmolLM2(Ops(library))
    tokens = model.encode(gpt2.SENTENCE) * 3
    expected = transformers_logits("AutoModelForCausalLM", smollm2.NAME, [tokens])
    parts = tokens[:20], tokens[20:-2], tokens[-2:-1], tokens[-1:]  # through the cache
    np.testing.assert_allclose(np.vstack([*map(model.logits, parts)]), expected, rtol=0, atol=1e-3)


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
    target.at_most(MATMUL_NOISE, ratios[MATMULS], f"{case}: matmul time with primnorm / without")


@functools.cache
def llama(library: str) -> smollm2.SmolLM2:
    return smollm2.SmolLM2(Ops(library))


def generate(library: str, prompt_tokens: int, steps: int) -> dict[str, tuple[float, float]]:
    """The seconds in matmuls and outside them, for a prompt and for the decoding after it."""
    model, seconds = llama(library), {}
    model.length, prompt = 0, np.resize(model.encode(gpt2.SENTENCE), prompt_tokens).tolist()
    for part, texts in (("prompt", [prompt]), ("decoding", [[token] for token in prompt[:steps]])):
        model.ops.seconds.clear()
        start = time.perf_counter()
        for tokens in texts:
            model.logits(tokens)
        total, matmuls = time.perf_counter() - start, model.ops.seconds[MATMULS]
        seconds[part] = matmuls, total - matmuls
    return seconds


@pytest.fixture(scope="module")
def generation_ratios(timed):
    """By part, the time with primnorm over that with NumPy formulas: in matmuls, and outside."""
    sizes = (512, 16) if timed else (16, 2)
    with worker.field(LIBRARIES) as field:
        runs = [
            {library: field[library].call(generate, library, *sizes) for library in field}
            for _ in range(6 if timed else 2)
        ][1:]
    return {
        part: np.median([np.divide(run["primnorm"][part], run["numpy"][part]) for run in runs], 0)
        for part in runs[0]["numpy"]
    }


@pytest.mark.parametrize(("part", "bound"), [("prompt", 5), ("decoding", 2)])
def test_smollm2_outside_its_matmuls(generation_ratios, target, part, bound):
    speedup = 1 / generation_ratios[part][1]
    target.at_least(bound, speedup, f"SmolLM2 {part}: all but matmuls, speedup over NumPy")


@pytest.mark.parametrize("part", ["prompt", "decoding"])
def test_smollm2_matmuls_are_no_slower(generation_ratios, target, part):
    label = f"SmolLM2 {part}: matmul time with primnorm / without"
    target.at_most(MATMUL_NOISE, generation_ratios[part][0], label)
