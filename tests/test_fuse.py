"""A fused function does what the plain one does. That one is the reference."""

import copy
import dataclasses
import functools
import math
import pickle
import threading
import traceback
from collections import OrderedDict, defaultdict, namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import primnorm as pn
from primnorm._plan import tuning
from tests.generated import programs
from tests.safety.pages import no_compiling
from tests.support import F32, assert_same_bits, sample

SHAPE = 40, 70


@pytest.fixture(autouse=True)
def fusing_small_arrays(monkeypatch):
    monkeypatch.setattr(tuning, "LARGEST_UNFUSED", -1)


@pytest.fixture
def x(rng):
    return sample(rng, SHAPE)


def assert_alike(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert_alike(list(got.items()), list(expected.items()))
    elif isinstance(expected, tuple | list):
        for pair in zip(got, expected, strict=True):
            assert_alike(*pair)
    elif isinstance(expected, np.ndarray | np.generic):
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5, strict=True)
    else:
        assert got == expected


def check(function, *args):
    """Three times, since the third may be a replay."""
    fused = pn.fuse(function)
    for _ in range(3):
        ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
        assert_alike(fused(*ours), function(*theirs))
        assert_alike(ours, theirs)
    return fused


def passes(function, *args):
    lines = str(pn.explain(pn.fuse(function), *args)).splitlines()
    return [line for line in lines[1:] if not line.startswith(" ")]


@pytest.mark.parametrize("seed", range(0, 80, 10))
def test_generated_programs(seed):
    for each in range(seed, seed + 10):
        programs.check(each)


@pytest.mark.parametrize("seed", [1216, 1320, 10199, 10789])
def test_programs_that_have_failed(seed):
    programs.check(seed)


def test_a_concatenation_whose_pieces_lie_in_different_steps(rng):
    big = sample(rng, (600, 600))
    check(lambda x: np.concatenate([np.exp(x), pn.max_pool(np.exp(x), 2, axes=0), x[:7]]), big)


Pair = namedtuple("Pair", "first second")


def test_results_keep_their_containers_and_types(x):
    check(lambda x: {"a": [x + 1, (x.sum(), x.argmax())], "b": Pair(x > 0, None), "c": 3}, x)
    same, view, twin, other = pn.fuse(lambda x: (x, x[1:], x + 1, x + 1))(x)
    assert (same is x and view.base is x.base) or np.shares_memory(view, x)
    assert not np.shares_memory(twin, other)


SCALE = 2.0


def scaled(x):
    return x * SCALE


def test_globals_closures_and_defaults_are_read_in_each_call(x, monkeypatch):
    shift = 0

    def function(x, factor=1):
        return scaled(x) * factor + shift

    fused = pn.fuse(function)
    for change in range(5):
        for _ in range(3):
            assert_same_bits(fused(x), function(x))
        shift += change == 0
        if change == 1:
            monkeypatch.setitem(globals(), "SCALE", 5.0)
        if change == 2:
            function.__defaults__ = (7,)
        if change == 3:
            monkeypatch.setitem(globals(), "scaled", lambda x: -x)


def test_a_replaced_function_of_numpy_is_called(x, monkeypatch):
    fused = check(lambda x: np.sqrt(abs(x)), x)
    monkeypatch.setattr(np, "sqrt", lambda a: a + 1)
    assert_same_bits(fused(x), abs(x) + 1)


def test_attributes_random_numbers_and_side_effects(x):
    class Layer:
        def __init__(self):
            self.rng, self.bias, self.kept = np.random.default_rng(0), np.zeros(70, F32), []

        def forward(self, x):
            self.bias += 1
            self.kept.append(hidden := x + self.bias)
            return hidden * (self.rng.random(x.shape) < 0.5)

        fused = pn.fuse(forward)

    ours, theirs = Layer(), Layer()
    for _ in range(3):
        assert_same_bits(ours.fused(x), theirs.forward(x))
    assert_alike([np.asarray(each) for each in ours.kept], theirs.kept)
    assert_alike(ours.kept[0] * 2, theirs.kept[0] * 2)
    assert_alike(pn.softmax(ours.kept[1]), pn.softmax(theirs.kept[1]))
    assert_alike(pickle.loads(pickle.dumps(ours.kept)), theirs.kept)


@pytest.mark.parametrize("size", [70, 100_000])
def test_an_array_that_the_function_refills_is_read_as_it_was(rng, size):
    def function(x):
        buffer, total = np.empty(size, F32), 0
        for value in range(3):
            buffer[:] = value
            total = total + x * buffer
        return total

    check(function, sample(rng, (30, size)) if size < 100 else sample(rng, size))


def test_a_plain_array_of_a_value_may_change_it(x):
    def function(x):
        y = x + 1
        memory, before = np.asarray(y), y * 2
        memory[0] = 7
        return before, y * 2

    check(function, x)


def test_a_write_is_seen_through_a_global_alias(x):
    def function(m):
        m += 1
        return x.sum()

    before = x.copy()
    assert_alike(pn.fuse(function)(x), (before + 1).sum())


def swap(a, b):
    kept = a.copy()
    a[...], b[...] = b.T, kept.T * 2


@pytest.mark.parametrize(
    "function",
    [
        swap,
        lambda a, b: np.subtract(a, a.mean(-1, keepdims=True), out=a),
        lambda a, b: np.add(a[1:], a[:-1], out=a[1:]),
        lambda a, b: (a * 2, a.__iadd__(a[0]), b.__imul__(a.T)),
        lambda a, b: a.__setitem__(a > 0, 0),
    ],
)
@pytest.mark.parametrize("are_aliased", [False, True])
def test_writes(rng, function, are_aliased):
    ours = sample(rng, (300, 300))
    theirs, fused = ours.copy(), pn.fuse(function)
    others = [each[::-1] if are_aliased else each + 1 for each in (ours, theirs)]
    for _ in range(3):
        assert_alike(fused(ours, others[0]), function(theirs, others[1]))
        assert_alike((ours, others[0]), (theirs, others[1]))


def test_an_optimizer_takes_one_pass_and_changes_lists_and_dicts(rng):
    def step(parameters, moments, log):
        for name, p in parameters.items():
            moments[name] = 0.9 * moments[name] + p
            p -= 0.1 * moments[name]
        log.append(p.sum())

    check(step, *({"w": sample(rng, SHAPE), "b": sample(rng, 9)} for _ in "pm"), [])

    def adam(p, g, m, v):
        m += 0.1 * (g - m)
        v += 0.001 * (g * g - v)
        p -= m / np.sqrt(abs(v))

    assert len(passes(adam, *(sample(rng, SHAPE) for _ in range(4)))) == 1


def test_writes_before_an_error_are_made_and_the_traceback_has_the_line(x):
    def function(x):
        x += 1
        return x + np.ones(3)

    expected = x + 1
    with pytest.raises(ValueError, match="broadcast") as caught:
        pn.fuse(function)(x)
    assert "return x + np.ones(3)" in "".join(traceback.format_tb(caught.tb))
    assert_same_bits(x, expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.reshape(7, 9),
        lambda x: x.sum(2),
        lambda x: x[40],
        lambda x: x @ x,
        lambda x: x & 1,
        lambda x: x.astype("uint8") + 300,
        lambda x: x.astype(int).__iadd__(0.5),
        lambda x: np.broadcast_to(x, (2, *x.shape)).__iadd__(1),
        lambda x: pn.layer_norm(x, np.ones(3)),
        lambda x: pn.batch_norm(x, mean=x[0], var=x[1]),
        lambda x: bool(x),
    ],
)
def test_errors_are_those_of_the_plain_function(x, function):
    with pytest.raises(Exception) as expected:
        function(x)
    with pytest.raises(expected.type) as got:
        pn.fuse(function)(x)
    assert str(got.value) == str(expected.value)


def test_what_is_not_fused_runs_in_numpy_and_fusing_goes_on(x, capsys):
    def function(x):
        y = np.fft.rfft(np.sort(x * 2)).real[:, [0, 3]] + 1
        print(f"{y.max():.1f}", isinstance(y, np.ndarray), np.isscalar(y.min()), len(y))
        return y * math.sqrt(abs(y).sum()) if y.max() > 0 else y

    check(function, x)
    assert len(set(capsys.readouterr().out.splitlines())) == 1
    steps = passes(function, x)
    assert "not fused: sort" in steps and steps[-1].startswith("pass")


def test_subclasses_reach_the_function_as_they_are(x):
    masked = np.ma.masked_less(x, 0)
    got = pn.fuse(lambda a, b: (type(b), a + b))(x, masked)
    assert got[0] is np.ma.MaskedArray and (got[1].mask == masked.mask).all()


def test_a_long_loop_is_cut_into_passes(x):
    def function(x):
        for step in range(1500):
            x = x * 0.5 + step % 3
        return x

    assert_same_bits(pn.fuse(function)(x), function(x))


def block(x, branch, weight, gain):
    h = x + branch * gain
    y = pn.rms_norm(h, weight)
    return np.exp(y - y.max(-1, keepdims=True)).sum(-1), h.sum(0), pn.avg_pool(h + 1, 2, axes=0)


def test_new_sizes_and_numbers_compile_nothing(rng):
    fused, weight = pn.fuse(block), sample(rng, 96)
    pn.prepare(fused, *sample(rng, (2, 50, 96)).copy(), weight, 0.5)
    for rows in (2, 3, 17, 333, 5000, 70_000):
        arguments = sample(rng, (rows, 96)), sample(rng, (rows, 96)), weight, rng.random()
        with no_compiling():
            got = fused(*arguments)
        np.testing.assert_allclose(got[0], block(*arguments)[0], rtol=1e-4)


def test_rows_and_columns_share_a_pass(x):
    def backward(dy, x):
        return dy - (dy * x).mean(-1, keepdims=True) * x, (dy * x).sum(0), dy.sum(0)

    assert len(passes(backward, x, x + 1)) == 1
    assert len(passes(lambda x: pn.max_pool(np.maximum(x, 0), 2, axes=0) * 2, x)) == 1


@pn.fuse
def doubled(x):
    return x * 2


def test_nesting_pickling_and_preparing(x):
    assert len(passes(lambda x: doubled(x) + 1, x)) == 1
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    assert_same_bits(pickle.loads(pickle.dumps(pn.fuse(scaled)))(x), scaled(x))
    before = x.copy()
    prepared = pn.prepare(pn.fuse(lambda a, b: a.__iadd__(b)), x, 1)
    assert_same_bits(x, before)
    assert_same_bits(prepared(x), before + 1)
    check(functools.partial(np.multiply, 3), x)
    with pytest.raises(TypeError, match="callable"):
        pn.fuse(3)


def test_many_threads_call_it_and_it_may_start_some(rng):
    arrays, start = [sample(rng, (n, 70)) for n in range(20, 28)], threading.Barrier(8)

    def call(x):
        start.wait()
        return all((doubled(x) == x * 2).all() for _ in range(50))

    def shared_out(x):
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda part: (part * 2).sum(), np.split(x, 4)))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(call, arrays))
    check(shared_out, arrays[0])


@pytest.mark.filterwarnings("ignore:you are shuffling")
def test_a_shuffle_loses_no_rows(x):
    before = x.copy()
    with pytest.raises(TypeError, match=r"np\.asarray"):
        pn.fuse(lambda x: np.random.default_rng(0).shuffle(x))(x)
    assert_same_bits(x, before)
    check(lambda x: np.random.default_rng(0).shuffle(np.asarray(x)), x)
    check(lambda x: np.random.default_rng(0).shuffle(x[0]), x)

    def copy_a_row(x):
        x[0] = x[1]

    check(copy_a_row, x)


def test_a_count_repeats_a_sequence(x):
    check(lambda x: ([7] * (x[0, :3] < 99).sum(), x.argmax() * (1,), x[0, :2] * [1, 2]), x)


@pytest.mark.parametrize("dtype", ["complex64", "longdouble", ">f4", "bfloat16"])
def test_every_function_of_a_rare_dtype(x, dtype):
    x, reductions = x.astype(dtype), programs.EXACT_REDUCTIONS + programs.SUMS
    forms = [*programs.EXACT_UNARY, *programs.FUNCTIONS, "{}**0.5", "{}.clip(None, 1)"]
    for form in forms + [f"np.{name}({{}}, axis=0)" for name in reductions]:
        function = eval(f"lambda x: {form.format('x')}", dict(programs.LIBRARIES))
        with np.errstate(all="ignore"):
            try:
                expected = function(x)
            except (TypeError, ValueError) as error:
                with pytest.raises(type(error)):
                    pn.fuse(function)(x)
                continue
            got = pn.fuse(function)(x)
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), form
        if dtype != "bfloat16":
            np.testing.assert_allclose(got, expected, rtol=1e-5, err_msg=form)


def test_attributes_and_other_dicts_get_plain_arrays(x):
    @dataclasses.dataclass
    class Layer:
        kept: object = None

        @pn.fuse
        def forward(self, x):
            self.kept = x * 2
            return Layer(x.sum()), OrderedDict(a=x + 1), defaultdict(list, a=x - 1)

    made, ordered, default = (layer := Layer()).forward(x)
    assert [type(each) for each in (layer.kept, ordered["a"], default["a"])] == [np.ndarray] * 3
    assert type(made.kept) is np.float32


def test_a_decoding_step_makes_no_pass(rng, monkeypatch):
    monkeypatch.undo()

    class Attention:
        @pn.fuse
        def __call__(self, token, keys, count):
            keys[count] = pn.rms_norm(token * 2)
            return pn.softmax(keys[: count + 1] @ token + 1), np.tanh(token[:, None] * token) * 2

    token, keys, layer = sample(rng, 100), sample(rng, (500, 100)), Attention()
    own = keys.copy()
    expected = Attention.__call__.__wrapped__(layer, token, own, 7)
    for got, wanted in zip((*layer(token, keys, 7), keys), (*expected, own), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)
    _, first, *others = str(pn.explain(layer, token, keys, 8)).splitlines()
    assert first.startswith("too small to fuse: mul")
    assert [each for each in others if each.startswith("pass")] == ["pass 1: multiply, tanh"]
