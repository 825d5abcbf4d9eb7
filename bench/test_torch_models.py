"""`primnorm.torch.convert` on Hugging Face's models: the same logits, and the time they take."""

import copy
import functools

import pytest

from bench import timing
from bench.targets import FIGURE

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pnt = pytest.importorskip("primnorm.torch")

RESNET, GPT2 = "microsoft/resnet-50", "openai-community/gpt2"


def resnet(timed, memory_format=torch.contiguous_format):
    model = transformers.AutoModelForImageClassification.from_pretrained(RESNET)
    pixels = torch.randn(8 if timed else 2, 3, 224, 224).contiguous(memory_format=memory_format)
    labels = torch.randint(model.config.num_labels, pixels.shape[:1])
    return model.to(memory_format=memory_format), pixels, labels


def gpt2(timed):
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    tokens = torch.randint(model.config.vocab_size, (1, 128 if timed else 16))
    return model, tokens, tokens


MODELS = {
    "ResNet-50": resnet,
    "ResNet-50, channels_last": functools.partial(resnet, memory_format=torch.channels_last),
    "GPT-2": gpt2,
}


@torch.no_grad()
def forward_pass(model, batch, labels):
    return model.eval()(batch).logits


def training_step(model, batch, labels):
    """The loss. The update is done in full but is of size 0, so that every turn does the same."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    torch.manual_seed(0)  # the same dropout on both sides
    loss = model.train()(batch, labels=labels).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


@pytest.mark.parametrize("name", MODELS)
def test_converted_model(name, target):
    torch.manual_seed(0)
    before, *inputs = MODELS[name](target.timed)
    models = {"before": before, "after": pnt.convert(copy.deepcopy(before))}
    assert "primnorm." in repr(models["after"])
    for work in (forward_pass, training_step):
        calls = {side: functools.partial(work, model, *inputs) for side, model in models.items()}
        torch.testing.assert_close(calls["after"](), calls["before"](), rtol=0, atol=1e-3)
        if target.timed:
            sides = {side: functools.partial(timing.time_once, c) for side, c in calls.items()}
            seconds = target.interleave(sides)
            times = ", ".join(f"{1e3 * each:.1f} ms {side}" for side, each in seconds.items())
            label = f"{name}, input {tuple(inputs[0].shape)}, {work.__name__.replace('_', ' ')}"
            target.properties.append((FIGURE, f"       {label}: {times}"))
