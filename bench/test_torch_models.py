"""`primnorm.torch.convert` on Hugging Face's models: the same logits, and the time they take."""

import copy
import functools
import math
import statistics

import pytest

from bench import timing
from bench.layer_clock import LayerClock

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pnt = pytest.importorskip("primnorm.torch")
break_even = pytest.importorskip("primnorm.torch._break_even")
nn = torch.nn

NOISE = 1.03  # of a whole model's time between turns
DECODED_TOKENS = 8


def resnet(timed, memory_format=torch.contiguous_format):
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    pixels = torch.randn(4 if timed else 2, 3, 224, 224).contiguous(memory_format=memory_format)
    return model.to(memory_format=memory_format), {"pixel_values": pixels}


def dinov2(timed):
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    return model, {"pixel_values": torch.randn(2 if timed else 1, 3, 224, 224)}


def language_model(name, timed):
    is_t5 = "t5" in name
    kind = transformers.AutoModelForSeq2SeqLM if is_t5 else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(name, dtype=torch.float32)
    tokens = torch.randint(model.config.vocab_size, (1, 128 if timed else 8))
    return model, {"input_ids": tokens} | ({"decoder_input_ids": tokens} if is_t5 else {})


MODELS = {
    "ResNet-50": resnet,
    "ResNet-50, channels_last": functools.partial(resnet, memory_format=torch.channels_last),
    "DINOv2": dinov2,
    "GPT-2": functools.partial(language_model, "openai-community/gpt2"),
    "T5": functools.partial(language_model, "google-t5/t5-small"),
    "SmolLM2": functools.partial(language_model, "HuggingFaceTB/SmolLM2-135M-Instruct"),
}


@torch.no_grad()
def forward_pass(model, inputs):
    """The logits; for DINOv2, which has no head, the features."""
    return model.eval()(**inputs)[0]


def training_step(model, inputs):
    """The update is done in full but is of size 0, so that every turn does the same."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    torch.manual_seed(0)  # the same dropout on both sides
    loss = model.train()(**inputs)[0].logsumexp(-1).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


@torch.no_grad()
def decoding(model, inputs):
    """One token at a time, with a cache of keys and values."""
    tokens, given, cache = inputs["input_ids"], {}, None
    name = "decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"
    if model.eval().config.is_encoder_decoder:
        given["encoder_outputs"] = (torch.ones(1, 8, model.config.d_model),)
    for token in tokens[:, :DECODED_TOKENS].split(1, dim=1):
        result = model(**{name: token}, **given, past_key_values=cache, use_cache=True)
        cache = result.past_key_values
    return result.logits


def medians(readings):
    """Of the whole time, and of each layer's."""
    layers = {
        name: statistics.median(each[name] for _, each in readings) for name in readings[0][1]
    }
    return statistics.median(whole for whole, _ in readings), layers


@pytest.fixture(scope="module", params=MODELS)
def pair(request, timed):
    """A model's name and inputs, and it and its converted copy, each with a clock."""
    torch.manual_seed(0)
    before, inputs = MODELS[request.param](timed)
    after = pnt.convert(copy.deepcopy(before))
    names = pnt.converted(after)
    norms = {name for name, layer in after.named_modules() if "Norm" in type(layer).__name__}
    assert norms
    assert norms <= set(names)
    return request.param, inputs, [(model, LayerClock(model, names)) for model in (before, after)]


@pytest.mark.parametrize("work", [forward_pass, decoding, training_step])
def test_converted_model(pair, work, target):
    name, inputs, sides = pair
    if work is decoding and "input_ids" not in inputs:
        pytest.skip("it reads no tokens")
    expected, got = (work(model, inputs) for model, _ in sides)
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-3)
    assert pnt.converted(sides[1][0])
    if not target.timed:
        return
    turns = [
        [clock.read(functools.partial(work, model, inputs)) for model, clock in sides]
        for _ in range(7 if work is training_step else 11)
    ]
    (whole_before, before), (whole_after, after) = map(medians, zip(*turns, strict=True))
    worst = max(before, key=lambda layer: after[layer] / before[layer])
    label = f"{name}, {work.__name__.replace('_', ' ')}: converted time / original time, of"
    together = sum(after.values()) / sum(before.values())
    with target.together():
        target.at_most(1.15 if work is decoding else 2 / 3, together, f"{label} the layers")
        target.at_most(1.15, after[worst] / before[worst], f"{label} the worst, {worst}")
        target.at_most(NOISE, whole_after / whole_before, f"{label} the model")


def test_a_small_model_trains_no_slower(target):
    before = nn.Sequential(
        *(each for _ in range(4) for each in (nn.Linear(64, 64), nn.LayerNorm(64)))
    )
    after, x = pnt.convert(copy.deepcopy(before)), torch.randn(32, 64)
    speedup = target.speedup(
        *(lambda m=m: m(x).sum().backward() for m in (after, before)), turns=21
    )
    target.at_most(
        NOISE, 1 / speedup, "Linear and LayerNorm on 32×64: converted time / original time"
    )


LAYERS = [
    *(nn.LayerNorm((32, 32)), nn.RMSNorm((32, 32)), nn.Softmax(-1)),
    *(nn.GroupNorm(8, 64), nn.BatchNorm2d(64), nn.InstanceNorm2d(64, affine=True)),
    *(nn.MaxPool2d(2), nn.AvgPool2d(2), nn.AdaptiveMaxPool2d(1), nn.AdaptiveAvgPool2d(1)),
]


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("mode", ["inference", "training"])
@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: type(layer).__name__)
def test_a_converted_layer_is_no_slower(target, layer, mode, memory_format):
    """At the least size at which it runs on primnorm, after a matmul has emptied the caches."""
    is_training, is_last = mode == "training", memory_format == torch.channels_last
    sizes = break_even.SIZES.get(break_even.RUNNERS[type(layer)])
    size = getattr(sizes, mode + "_channels_last" * is_last, 0)
    if size == math.inf or (is_last and isinstance(layer, nn.LayerNorm | nn.RMSNorm | nn.Softmax)):
        pytest.skip("it runs its own code, or has no channels")
    x = torch.randn(max(1, size >> 16), 64, 32, 32).contiguous(memory_format=memory_format)
    before = copy.deepcopy(layer).train(is_training).requires_grad_(is_training)
    after, dy = pnt.convert(copy.deepcopy(before)), torch.randn_like(before(x))
    x.requires_grad_(is_training)
    weights = torch.ones(4096, 3072)

    def after_a_matmul(tensor, work):
        torch.ones(4, 4096) @ weights
        tensor.data.mul_(1)  # which a model has only just written
        return timing.time_once(work)

    def turn(side):
        results = []
        seconds = after_a_matmul(x, lambda: results.append(side(x)))
        if is_training:
            leaves = x, *side.parameters()
            seconds += after_a_matmul(dy, lambda: torch.autograd.grad(results, leaves, dy))
        return seconds

    sides = {"before": functools.partial(turn, before), "after": functools.partial(turn, after)}
    seconds = target.interleave(sides, 25)
    label = f"{type(layer).__name__}, {mode}{', channels-last' * is_last}"
    label += ": converted time / original time"
    target.at_most(1.1, seconds["after"] / seconds["before"], label)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_group_norm_with_silu(target, memory_format):
    x = torch.randn(2, 320, 64, 64).contiguous(memory_format=memory_format)
    dy, leaves = torch.randn_like(x), [t.requires_grad_() for t in (x, *torch.randn(2, 320))]

    def ours():
        return torch.autograd.grad(pnt.group_norm(x, 32, *leaves[1:], post_ops="silu"), leaves, dy)

    def theirs():
        functional = torch.nn.functional
        return torch.autograd.grad(
            functional.silu(functional.group_norm(x, 32, *leaves[1:])), leaves, dy
        )

    torch.testing.assert_close(ours(), theirs(), rtol=1e-3, atol=1e-3)
    label = f"group norm and SiLU, forward and backward, {memory_format}: speedup"
    target.at_least(1.5, target.speedup(ours, theirs, turns=9), label)
