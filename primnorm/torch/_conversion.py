"""`convert`, `revert` and `converted`.

A converted layer keeps its class, since many tools look that up in a table. It gets a few
attributes of its own instead, of which `forward` tries a runner before the class's code.
"""

from __future__ import annotations

import copyreg
import inspect
import types
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from primnorm.torch._foreign import recognised
from primnorm.torch._forward import RUNNER, forward_for, is_ours
from primnorm.torch._runners import KINDS, RUNNERS, Runner, kind_of

Model = TypeVar("Model", bound=nn.Module)

# Accelerate's hooks replace `forward`, and keep the one that they call under the second name.
_PLACES = "forward", "_old_forward"


def _get_name(layer: nn.Module) -> str:
    return f"primnorm.{type(layer).__name__}" if _runs_on_primnorm(layer) else type(layer).__name__


def _reduce_ex(layer: nn.Module, protocol: int) -> Any:
    """A copy or a pickle gets methods that are bound to itself."""
    _restore_forward(layer)
    reduced: Any = type(layer).__reduce_ex__(layer, protocol)
    make, arguments, state, *rest = reduced
    if make is not copyreg.__newobj__ or not isinstance(state, dict):  # type: ignore[attr-defined]
        return make, arguments, state, *rest
    place = next((place for place in _PLACES if is_ours(state.get(place))), None)
    state = {name: value for name, value in state.items() if name not in (place, *_ATTRIBUTES)}
    if place is None:
        return make, arguments, state, *rest
    runner = vars(layer)[RUNNER]
    given = None if runner in RUNNERS.values() else runner
    return new_converted, (type(layer), given, place), state, *rest


def _replicate(layer: nn.Module) -> nn.Module:
    """For `DataParallel`, whose replicas are on other devices."""
    _detach(replica := type(layer)._replicate_for_data_parallel(layer))
    return replica


def _restore_forward(layer: nn.Module) -> None:
    """The `kernels` package deletes it from Hugging Face's layers at each `train` and `eval`."""
    attributes = vars(layer)
    if "forward" not in attributes and "_call_impl" in attributes and RUNNER in attributes:
        attributes["forward"] = types.MethodType(forward_for(type(layer).forward), layer)


def _call_impl(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        _restore_forward(layer)
    return type(layer)._call_impl(layer, *args, **kwargs)


_METHODS: dict[str, Callable[..., Any]] = {
    "_get_name": _get_name,
    "__reduce_ex__": _reduce_ex,
    "_replicate_for_data_parallel": _replicate,
}
_ATTRIBUTES = RUNNER, "_call_impl", *_METHODS


def new_converted(kind: type[Model], runner: Runner | None = None, place: str = "forward") -> Model:
    """A converted layer that is yet to get its state. Pickles name this function."""
    layer = kind.__new__(kind)
    _attach(layer, runner or next(RUNNERS[base] for base in kind.__mro__ if base in RUNNERS), place)
    return layer


def _attach(layer: nn.Module, runner: Runner, place: str) -> None:
    methods = _METHODS | {place: forward_for(type(layer).forward)}
    if hasattr(type(layer), "kernel_layer_name"):
        methods["_call_impl"] = _call_impl
    vars(layer).update({name: types.MethodType(each, layer) for name, each in methods.items()})
    vars(layer)[RUNNER] = runner


def _detach(layer: nn.Module) -> None:
    """A `forward` of ours that something else has wrapped stays, but has no runner any more."""
    attributes = vars(layer)
    for name in _ATTRIBUTES:
        attributes.pop(name, None)
    if is_ours(attributes.get("forward")):
        del attributes["forward"]
    if is_ours(attributes.get("_old_forward")):
        attributes["_old_forward"] = types.MethodType(type(layer).forward, layer)


def _runs_on_primnorm(layer: nn.Module) -> bool:
    _restore_forward(layer)
    methods = (vars(layer).get(place) for place in _PLACES)
    return RUNNER in vars(layer) and any(
        is_ours(each) and each.__wrapped__ is type(layer).forward  # type: ignore[union-attr]
        for each in methods
    )


def _place_of_forward(layer: nn.Module) -> str | None:
    """Where the class's own `forward` is called from; None if something else has replaced it."""
    own = types.MethodType(type(layer).forward, layer)
    if vars(layer).get("forward", own) == own:
        return "forward"
    return "_old_forward" if vars(layer).get("_old_forward") == own else None


def _check(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")


def _wanted_kinds(kinds: str | Iterable[str] | None) -> set[str]:
    if kinds is None:
        return set(KINDS)
    wanted = {kinds} if isinstance(kinds, str) else set(kinds)
    if unknown := wanted - set(KINDS):
        names = ", ".join(sorted(map(repr, unknown)))
        raise ValueError(f"kinds must be among {', '.join(KINDS)}; got {names}")
    return wanted


def convert(model: Model, *, kinds: str | Iterable[str] | None = None) -> Model:
    """Make a model's norms, pools and softmax layers run on primnorm, in place.

    Each stays the same object, of the same class. Wherever no kernel applies, or its input is too
    small for one to pay, it runs its own code.

    Subclasses of PyTorch's layers may compute something else, so they are left alone. Any other
    layer is converted if it computes an RMS norm. It warns if nothing runs on primnorm afterwards.

    Parameters
    ----------
    model : torch.nn.Module
        A model, or a single layer.
    kinds : str or iterable of str, optional
        Convert only these: "layer_norm", "rms_norm", "group_norm", "batch_norm", "instance_norm",
        "softmax", "max_pool" and "avg_pool". The pools include the adaptive ones. Layers of other
        kinds stay as they are, converted or not.

    Returns
    -------
    torch.nn.Module
        `model`, with the same `state_dict`.

    Examples
    --------
    >>> import torch, primnorm.torch as pnt
    >>> pnt.convert(torch.nn.Sequential(torch.nn.ReLU(), torch.nn.AvgPool2d(2)))
    Sequential(
      (0): ReLU()
      (1): primnorm.AvgPool2d(kernel_size=2, stride=2, padding=0)
    )
    """
    _check(model)
    wanted = _wanted_kinds(kinds)
    for layer in model.modules():
        if kind_of(layer) not in wanted:
            continue
        if isinstance(layer, torch.jit.ScriptModule) or not inspect.isfunction(type(layer).forward):
            continue
        place = _place_of_forward(layer)
        if place is None:
            continue
        runner: Any = RUNNERS.get(type(layer)) or recognised(layer)
        if runner:
            _attach(layer, runner, place)
    if not converted(model):
        warnings.warn(
            f"convert found no layer in this {type(model).__name__} that primnorm can run",
            stacklevel=2,
        )
    return model


def revert(model: Model) -> Model:
    """Undo `convert`, in place.

    Parameters
    ----------
    model : torch.nn.Module

    Returns
    -------
    torch.nn.Module
        `model`, whose pickles then need no primnorm.

    Examples
    --------
    >>> import torch, primnorm.torch as pnt
    >>> pnt.revert(pnt.convert(torch.nn.Softmax(-1)))
    Softmax(dim=-1)
    """
    _check(model)
    for layer in model.modules():
        if RUNNER in vars(layer):
            _detach(layer)
    return model


def converted(model: nn.Module) -> list[str]:
    """The names of the layers that run on primnorm, as in `named_modules`.

    Parameters
    ----------
    model : torch.nn.Module

    Returns
    -------
    list of str

    Examples
    --------
    >>> import torch, primnorm.torch as pnt
    >>> pnt.converted(pnt.convert(torch.nn.Sequential(torch.nn.ReLU(), torch.nn.LayerNorm(4))))
    ['1']
    """
    _check(model)
    return [name for name, layer in model.named_modules() if _runs_on_primnorm(layer)]
