"""`primnorm.torch.convert`: a converted model behaves as its original does."""

import copy
import pickle

import pytest

from tests.support import need

torch = need("torch")
pnt = need("primnorm.torch")
nn = torch.nn


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def network():
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(6, 6, 1, bias=False), nn.BatchNorm2d(6), nn.ReLU(inplace=True)),
        nn.MaxPool2d(3, 2, 1),
        nn.GroupNorm(3, 6),
        nn.AvgPool2d(3, 2, 1),
        nn.Flatten(),
        nn.LayerNorm(36),
        nn.RMSNorm(36),
    )


def history(model, batches, run=None):
    """Outputs over some steps of training and one evaluation, and the final state."""
    run, outputs = run or model, []
    for x in batches:
        outputs.append(y := run(x))
        model.zero_grad()
        y.sin().mean().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
    model.eval()
    with torch.no_grad():
        return outputs, run(batches[0]), model.state_dict()


def assert_same_history(model, wrap=lambda model: model):
    batches = torch.randn(3, 2, 6, 7, 9) + 1
    converted = pnt.convert(copy.deepcopy(model))
    got, expected = history(converted, batches, wrap(converted)), history(model, batches)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def is_converted(layer):
    return type(layer).__module__.startswith("primnorm.")


def test_training_and_evaluation():
    assert_same_history(network())


@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"track_running_stats": False}])
def test_running_statistics(options):
    assert_same_history(nn.BatchNorm2d(6, **options))


def test_tracking_switched_off_later():
    layer = nn.BatchNorm2d(6)
    layer.track_running_stats = False
    assert_same_history(layer)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", ["BatchNorm", "MaxPool", "AvgPool"])
def test_every_rank(kind, rank):
    layer, x = getattr(nn, f"{kind}{rank}d")(2).eval(), torch.randn(2, 2, *[4] * rank)
    expected = layer(x)
    assert is_converted(pnt.convert(layer))
    torch.testing.assert_close(layer(x), expected)


def test_layers_keep_their_identity_state_and_hooks():
    model, seen = network().eval(), []
    model[2].register_forward_hook(lambda layer, *_: seen.append(layer))
    layers, state = list(model.modules()), model.state_dict(keep_vars=True)
    assert pnt.convert(pnt.convert(model)) is model
    assert list(model.modules()) == layers
    assert sum(map(is_converted, layers)) == 6
    assert not any(layer.training for layer in layers)
    after = model.state_dict(keep_vars=True)
    assert [(k, id(v)) for k, v in after.items()] == [(k, id(v)) for k, v in state.items()]
    model(torch.randn(2, 6, 7, 9))
    assert seen == [model[2]]
    assert isinstance(model[2], nn.GroupNorm)


def test_subclasses_are_left_alone():
    class Doubled(nn.LayerNorm):
        def forward(self, x):
            return 2 * super().forward(x)

    layers = Doubled(4), nn.SyncBatchNorm(4), nn.LazyBatchNorm2d(), nn.InstanceNorm2d(4)
    assert not any(map(is_converted, pnt.convert(nn.Sequential(*layers))))


def test_pickle():
    assert is_converted(pickle.loads(pickle.dumps(pnt.convert(network())))[1])


def test_needs_a_module():
    with pytest.raises(TypeError, match="model must be"):
        pnt.convert(network().state_dict())


@pytest.mark.slow
def test_compiled_with_inductor():
    assert_same_history(network(), lambda model: torch.compile(model, fullgraph=True))


@pytest.mark.slow
def test_exported():
    model, x = pnt.convert(network().eval()), torch.randn(2, 6, 7, 9)
    program = torch.export.export(model, (x,))
    assert "primnorm.max_pool" in str(program.graph)
    torch.testing.assert_close(program.module()(x), model(x))
