"""Seeded programs in plain NumPy, which `pn.fuse` must not change.

A program is written line by line, and each line is run at once, so the next knows the shapes. Each
variable has a bound on its error. That is 0 unless a function or a sum has rounded, and such a
variable only goes into continuous operations.

    python -m tests.generated.programs --seed 0 --count 20000
"""

import argparse
import contextlib
import itertools
import math
import multiprocessing
import re
import sys
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import ml_dtypes
import numpy as np
from scipy import special

import primnorm as pn
from primnorm._plan import tuning

DTYPES = [*["float32"] * 10, *["float64"] * 3, "float16", "bfloat16", "bool"]
DTYPES += ["uint8", "uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
SIZES = 1, 2, 3, 4, 5, 6, 8, 12, 16, 17, 33, 64, 70, 130
LIBRARIES = {"np": np, "pn": pn, "erf": special.erf, "expit": special.expit}

EXACT_UNARY = """-{} +{} abs({}) ~{} np.sqrt({}) np.square({}) {}**2 np.floor({})
    np.ceil({}) np.rint({}) np.trunc({}) np.sign({}) np.isnan({}) np.isinf({})
    np.isfinite({}) np.round({}) np.reciprocal({}) {}.round(1) np.round({},-1)
    np.nan_to_num({}) np.logical_not({}) {}.copy() np.clip({},-1,2) {}.clip(1)
    np.zeros_like({}) np.full_like({},3) pn.cast({},'int16') pn.quantize({},0.25,3)
    pn.dequantize({},0.5) pn.apply({},'relu')""".split()
EXACT_BINARY = """{}+{} {}-{} {}*{} {}/{} {}+{} {}*{} {}<{} {}<={} {}>{} {}>={} {}=={}
    {}!={} {}&{} {}|{} {}^{} {}<<{} {}>>{} np.maximum({},{}) np.minimum({},{})
    np.logical_and({},{}) np.logical_or({},{}) np.logical_xor({},{}) {}%{} {}//{}""".split()
FUNCTIONS = """np.exp({}) np.exp2({}) np.expm1({}) np.log({}) np.log1p({}) np.log2({})
    np.log10({}) np.tanh({}) np.sin({}) np.cos({}) erf({}) expit({}) {}**3 {}**-1
    {}**1.7 2**{} np.hypot({},2) np.arctan2({},0.5) np.arctan2(1,{}) np.logaddexp({},1)
    pn.apply({},'gelu')""".split()
FUNCTIONS += ["pn.apply({}, lambda t: np.sin(t) * 2)"]
ROWS = """pn.softmax({}) pn.log_softmax({}) pn.layer_norm({}) pn.rms_norm({})
    pn.softmax({},0) pn.softmax({},scale=0.5,post_ops='square') pn.layer_norm({},axis=0)""".split()
POOLS = """pn.max_pool({},3,1,1,axes=-1) pn.min_pool({},2,1,axes=0)
    pn.max_pool({},2,axes=(0,1)) pn.avg_pool({},3,2,1,axes=-1)
    pn.avg_pool({},3,1,1,axes=(-2,-1)) pn.resize({},7,axes=-1)
    pn.max_pool({},3,1,1,axes=0,padding_mode='wrap')""".split()
UNFUSED = """np.sort({},axis=None) {}.cumsum(-1) np.diagonal({}) {}[[0,0]]
    np.asarray({}) np.roll({},1) np.array({}) np.tan({}) {}.real
    np.broadcast_to({},(2,)+{}.shape) {}.flat[0] np.float64(float({}.max()))""".split()
UNFUSED += ["{} + 1 if {}.max() > 0 else {} * 2"]
EXACT_REDUCTIONS = ["min", "max", "nanmin", "nanmax", "any", "all", "argmin", "argmax"]
SUMS = ["sum", "mean", "var", "std", "nansum", "nanmean", "nanvar", "nanstd", "linalg.norm"]
SCALARS = """2 -3 0.5 0.1 1e-3 300 True np.float32(1.5) np.float64(0.3) np.int8(3)""".split()


def recording_small_arrays(seed):
    """All of them, or for some seeds all but the smallest."""
    return mock.patch.multiple(
        tuning, LARGEST_UNRECORDED=-1, LARGEST_UNFUSED=-1 if seed % 4 else 60
    )


def is_float(value):
    return value.dtype.kind == "f" or value.dtype.name == "bfloat16"


def largest(value):
    values = abs(np.asarray(value, np.float64))
    return float(values[np.isfinite(values)].max(initial=0))


def precision(value):
    return max(4 * float(ml_dtypes.finfo(value.dtype).eps), 1e-5 if value.itemsize < 8 else 1e-12)


def arguments_of(seed, data_seed):
    """Their shapes broadcast. Some are strided, and some are views of the first."""
    rng, data = np.random.default_rng([seed, 1]), np.random.default_rng([seed, data_seed])
    shape = [int(n) for n in rng.choice(SIZES, rng.choice([1, 2, 2, 3, 3, 4]))]
    while math.prod(shape) > 20_000:
        shape[np.argmax(shape)] //= 2
    if rng.random() < 0.1:  # enough for tiles and threads
        shape[rng.integers(len(shape))] *= 300_000 // math.prod(shape)
    arrays, usual = [], rng.choice(DTYPES)
    for number in range(rng.integers(1, 4)):
        own = [1 if number and rng.random() < 0.25 else n for n in shape]
        own = own[rng.integers(len(own) + 1) :] if number and rng.random() < 0.3 else own
        dtype = np.dtype(usual if rng.random() < 0.7 else rng.choice(DTYPES))
        steps = [int(rng.choice([1, 1, 1, 1, 1, 1, 1, 2, -1])) for _ in own]
        order = rng.permutation(len(own)) if rng.random() < 0.15 else np.arange(len(own))
        values = data.normal(0, 3, [own[axis] * abs(steps[axis]) for axis in order])
        if dtype.kind in "iub":
            values = np.array(values * (dtype.kind != "b") * 9 + values, np.int64)
        elif rng.random() < 0.15:
            spots = data.random(values.shape) < 0.05
            values = np.where(spots, data.choice([np.nan, np.inf, -np.inf, 0], spots.shape), values)
        array = np.array(values, np.int64 if dtype.kind in "iu" else None).astype(dtype)
        array = array.transpose(np.argsort(order))[(*(slice(None, None, s) for s in steps), ...)]
        alias = rng.choice(["same", "flipped", "row", *[None] * 15]) if number else None
        first = arrays[0] if arrays else array
        arrays.append({"same": first, "flipped": first[::-1], "row": first[:1]}.get(alias, array))
    return arrays


class Writer:
    def __init__(self, seed):
        self.rng, self.lines = np.random.default_rng([seed, 2]), []
        arrays = arguments_of(seed, 3)
        self.parameters = [f"x{n}" for n in range(len(arrays))]
        self.values = dict(zip(self.parameters, arrays, strict=True))
        self.errors = dict.fromkeys(self.parameters, 0.0)
        kinds = [self.unary, *[self.binary] * 4, self.where, self.cast, self.function, self.smooth]
        kinds += [*[self.view] * 3, *[self.reduction] * 2, *[self.write] * 2, self.joined]
        kinds += [self.primitive, self.unfused]
        wanted = self.rng.integers(2, 9)
        for _ in range(10 * wanted):
            if len(self.lines) < wanted:
                with contextlib.suppress(TypeError, ValueError, IndexError, OverflowError):
                    self.pick(kinds)()
        names = list(self.values)
        self.results = [names[-1], *(name for name in names[:-1] if self.rng.random() < 0.15)]

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def variable(self, is_exact=True):
        """Mostly a recent one."""
        names = [name for name, error in self.errors.items() if not (is_exact and error)]
        return names[-1] if self.rng.random() < 0.5 else self.pick(names)

    def run(self, line):
        scope = LIBRARIES | self.values
        shapes = [
            self.values[name].shape for name in re.findall(r"\b[xv]\d+", line) if name in scope
        ]
        by_axis = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
        if math.prod(map(max, by_axis)) > 2_000_000:  # if they broadcast
            raise ValueError
        exec(line, scope)
        return scope

    def let(self, expression, error=lambda _: 0.0):
        name = f"v{len(self.values)}"
        value = self.run(f"{name} = {expression}")[name]
        if not 0 < value.size <= 2_000_000:
            raise ValueError
        self.errors[name], self.values[name] = error(value), value
        self.lines.append(f"{name} = {expression}")

    def rounding(self, carried=0.0, scale=0.0):
        """The error of a line that rounds, beyond that which it has `carried` in."""

        def error(value):
            if not is_float(value) or max(largest(value), scale) > 1e4:
                raise ValueError
            return carried + precision(value) * (max(largest(value), scale) + 1e-3)

        return error

    def unary(self):
        self.let(self.pick(EXACT_UNARY).format(self.variable()))

    def binary(self):
        other = self.pick(SCALARS) if self.rng.random() < 0.3 else self.variable()
        self.let(self.pick(EXACT_BINARY).format(*self.rng.permutation([self.variable(), other])))

    def where(self):
        other = self.pick([*SCALARS[:5], self.variable()])
        self.let(f"np.where({self.variable()} > 0, {self.variable()}, {other})")

    def cast(self):
        name, dtype = self.variable(), np.dtype(self.pick(DTYPES))
        value = self.values[name]
        is_defined = np.isfinite(value).all() and largest(value) < 2e9
        if dtype.kind in "iu" and is_float(value) and not is_defined:
            raise ValueError  # C leaves that open
        is_signed = dtype.kind == "u" and is_float(value)
        is_signed = is_signed and (dtype.itemsize >= 4 or value.dtype.name == "bfloat16")
        self.let(f"{f'abs({name})' if is_signed else name}.astype('{dtype.name}')")

    def function(self):
        name, expression = self.variable(), self.pick(FUNCTIONS)
        if largest(self.values[name]) > 1e3 or (
            self.values[name].itemsize == 2 and "pn." in expression
        ):
            raise ValueError
        self.let(expression.format(name), self.rounding())

    def smooth(self):
        a, b = self.variable(is_exact=False), self.variable(is_exact=False)
        sizes, errors = [largest(self.values[n]) for n in (a, b)], [self.errors[n] for n in (a, b)]
        if not all(np.isfinite(self.values[name]).all() for name in (a, b)):
            raise ValueError
        expression = self.pick(["{}+{}", "{}-{}", "{}*{}", "np.maximum({},{})", "np.tanh({})+{}"])
        gain = max(*sizes, 1) + sum(errors) if "*" in expression else 1
        extra = precision(np.tanh(self.values[a])) if "tanh" in expression else 0
        self.let(expression.format(a, b), self.rounding(sum(errors) * gain + extra, max(sizes)))

    def key(self, shape):
        def entry(n):
            half, place = n // 2, self.rng.integers(n)
            return self.pick(
                [*[":"] * 6, "1:", ":-1", f":{half}", f"{half}:", "::2", "::-1", place]
            )

        entries = [str(entry(n)) for n in shape]
        entries.insert(self.rng.integers(len(shape) + 1), self.pick(["None", "...", "...", "..."]))
        return ", ".join(entries)

    def view(self):
        name = self.variable(is_exact=False)
        value, axes = self.values[name], self.rng.permutation(self.values[name].ndim).tolist()
        factor, axis = self.pick([1, 2, 3, 4, 5]), self.pick(axes)
        options = [
            *[f"{name}[{self.key(value.shape)}]"] * 4,
            f"{name}.transpose({axes})",
            f"{name}.T",
            f"np.swapaxes({name}, {axis}, -1)",
            f"np.moveaxis({name}, 0, {axis})",
            f"{name}.reshape({factor}, -1)",
            f"{name}.reshape(-1, {name}.shape[-1])",
            f"{name}.reshape(*{name}.shape[:-1], -1, {factor})",
            f"{name}.ravel()",
            f"np.squeeze({name})",
            f"np.expand_dims({name}, {axis})",
            f"np.flip({name}, {axis})",
            f"np.split({name}, 2, {axis})[{self.pick([0, 1])}]",
            f"np.array_split({name}, [1, 3], {axis})[1]",
        ]
        self.let(self.pick(options), lambda _: self.errors[name])

    def joined(self):
        names = [self.variable(is_exact=False) for _ in range(self.pick([1, 2, 2, 3]))]
        axis, function = self.pick([0, -1, 1]), self.pick(["concatenate", "stack"])
        error = max(self.errors[name] for name in names)
        self.let(f"np.{function}([{', '.join(names)}], {axis})", lambda _: error)

    def reduction(self):
        function = self.pick(EXACT_REDUCTIONS + SUMS + ["sum", "mean", "max"])
        name = self.variable(is_exact=function not in ("sum", "mean", "min", "max"))
        value, carried = self.values[name], self.errors[name]
        some = tuple(axis for axis in range(value.ndim) if self.rng.random() < 0.5)
        axis = self.pick([None, -1, -1, 0, some])
        options = f"axis={axis}, keepdims={self.pick([True, True, False])}"
        options += self.pick(["", ", ddof=1"]) if function.endswith(("var", "std")) else ""
        is_method = hasattr(np.ndarray, function) and self.rng.random() < 0.5
        call = f"{name}.{function}({options})" if is_method else f"np.{function}({name}, {options})"
        if function in EXACT_REDUCTIONS or (function.endswith("sum") and not is_float(value)):
            self.let(call, lambda _: carried)
            return

        def error(result):
            count = value.size // result.size
            # NumPy adds row after row, in the array's own type.
            if count > (8 if is_float(value) and value.itemsize == 2 else 2000):
                raise ValueError
            gain = count if function.endswith(("sum", "norm")) else 1
            power = 2 if function.endswith("var") else 1
            scale = largest(value) ** power * gain * (1 + count / 200)
            return self.rounding(carried * gain, min(scale, 1e4))(result) * max(1, scale / 1e4)

        if is_float(value) and largest(value) > (50 if value.itemsize == 2 else 1e9):
            raise ValueError
        self.let(call, error)

    def primitive(self):
        name, expression = self.variable(), self.pick(ROWS + POOLS + ["batch"])
        value = self.values[name]
        if expression == "batch":
            statistics = ", ".join(
                f"{n}=np.linspace(1, 2, {name}.shape[1])" for n in ("mean", "var")
            )
            expression = f"pn.batch_norm({{}}, {statistics}, post_ops='relu')"
        if not np.isfinite(value).all():
            raise ValueError
        is_exact = expression.startswith(("pn.max_pool", "pn.min_pool"))
        rounding = self.rounding(scale=largest(value))
        self.let(expression.format(name), lambda y: rounding(y) if is_float(y) > is_exact else 0.0)

    def unfused(self):
        name = self.variable()
        if self.rng.random() < 0.8 or self.values[name].size > 5000:
            self.let(self.pick(UNFUSED).replace("{}", name))
        elif np.isfinite(value := self.values[name]).all():
            scale = largest(value) ** 2 * value.shape[-1]
            self.let(f"{name} @ {name}.swapaxes(-1, -2)", self.rounding(scale=scale))

    def write(self):
        target, source = (
            self.variable(),
            self.pick([self.variable(), self.variable(), *SCALARS[:4]]),
        )
        value = self.values[target]
        if not isinstance(value, np.ndarray):
            raise ValueError
        key, given = self.key(value.shape), np.asarray(eval(source, LIBRARIES | self.values))
        is_open = is_float(given) and not is_float(value)  # out of range, C leaves the result open
        options = [
            *[f"{target} {self.pick('+-*/')}= {source}"] * 3,
            f"{target}[{key}] += {source}",
            f"{target}[{key}] = {target}[{key}] * 2",
            f"np.add({target}, {source}, out={target})",
            f"np.maximum({self.variable()}, {source}, out={target})",
            f"{target}[{target} > 1] = {self.pick(SCALARS[:4])}",
            *[f"{target}[{key}] = {source}", f"{target}[...] = {source}"] * (not is_open),
        ]
        self.run(line := self.pick(options))
        self.lines.append(line)

    @property
    def source(self):
        lines = [*self.lines, f"return {', '.join(self.results)},"]
        if self.rng.random() < 0.3:  # so that it is not closed
            lines.insert(0, "calls.append(1)")
        return f"def program({', '.join(self.parameters)}):\n    " + "\n    ".join(lines)


def assert_alike(got, expected, error, name):
    assert (type(got), got.dtype, got.shape) == (type(expected), expected.dtype, expected.shape), (
        name
    )
    if is_float(expected):
        got, expected = (np.asarray(each, np.float64) for each in (got, expected))
        np.testing.assert_allclose(got, expected, rtol=0, atol=2 * error, err_msg=name)
    else:
        np.testing.assert_array_equal(got, expected, err_msg=name)


def check(seed):
    """For every other seed the program is recorded with other values first, and may be replayed."""
    with (
        np.errstate(all="ignore"),
        warnings.catch_warnings(action="ignore"),
        recording_small_arrays(seed),
    ):
        writer = Writer(seed)
        exec(source := writer.source, scope := LIBRARIES | {"calls": []})
        plain, fused = scope["program"], pn.fuse(scope["program"])
        try:
            expected = plain(*(theirs := arguments_of(seed, 3)))
            for data_seed in (4, 4, 3) if seed % 2 else (3,):
                with contextlib.suppress(*[ValueError] * (data_seed != 3)):
                    got = fused(*(ours := arguments_of(seed, data_seed)))
            for name, own, other in zip(writer.results, got, expected, strict=True):
                assert_alike(own, other, writer.errors[name], name)
            for name, own, other in zip(writer.parameters, ours, theirs, strict=True):
                assert_alike(own, other, 0, name)
                sharing = (
                    [np.shares_memory(a, r) for r in rs]
                    for a, rs in ((own, got), (other, expected))
                )
                assert next(sharing) == next(sharing), f"views of {name}"
        except Exception as error:
            kinds = [f"{a.dtype} {a.shape} {a.strides}" for a in arguments_of(seed, 3)]
            error.add_note(f"seed {seed}: {'; '.join(kinds)}\n{source}")
            raise


def failure_of(seed):
    try:
        check(seed)
    except Exception:
        return traceback.format_exc(-3)
    return None


def main():
    parser = argparse.ArgumentParser("python -m tests.generated.programs", description=__doc__)
    parser.add_argument("--seed", type=int, required=True, help="that of the first program")
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--processes", type=int, default=1)
    options, failures = parser.parse_args(), 0
    seeds = range(options.seed, options.seed + options.count)
    spawning = multiprocessing.get_context("spawn")
    for start in range(0, len(seeds), 2000):  # a process keeps all its kernels, so it is replaced
        with ProcessPoolExecutor(options.processes, spawning) as pool:
            for failure in filter(None, pool.map(failure_of, seeds[start:][:2000], chunksize=20)):
                failures += 1
                print(failure, flush=True)
        print(f"{min(start + 2000, len(seeds))} programs", flush=True)
    print(f"{options.count} programs, {failures} failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
