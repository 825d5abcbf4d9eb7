"""The `forward` of a converted layer, which tries a runner before the class's own code."""

from __future__ import annotations

import functools
import types
from typing import Any

from torch import nn

from primnorm.torch._runners import pytorchs_layer_norm

RUNNER = "_primnorm_runner"  # the attribute of a layer that holds it

_forwards: set[Any] = set()


@functools.cache
def forward_for(original: Any) -> Any:
    """The replacement for a class's `forward`.

    TorchScript must compile `original` in its place. It finds that source through `__wrapped__`,
    but looks up the source's names in the replacement's globals, so those must be `original`'s.
    """
    replacement = _replacement(original)
    forward = types.FunctionType(
        replacement.__code__, original.__globals__, closure=replacement.__closure__
    )
    _forwards.add(functools.update_wrapper(forward, original))
    return forward


def is_ours(method: Any) -> bool:
    return isinstance(method, types.MethodType) and method.__func__ in _forwards


def _replacement(original: Any) -> Any:
    # `forward` runs without this module's globals. Every name that it uses is therefore imported
    # or assigned here, which puts it in the closure.
    from torch import Tensor
    from torch.compiler import is_dynamo_compiling
    from torch.nn.modules.module import _global_backward_hooks

    from primnorm.torch._break_even import pays
    from primnorm.torch._failures import UNEXPECTED, warn_of_failure

    runner_attribute = RUNNER
    input_name = next(iter(original.__code__.co_varnames[1:]), None)
    for_small_inputs = pytorchs_layer_norm if original is nn.LayerNorm.forward else original

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        own, x = type(self).forward, None
        if is_dynamo_compiling() or own is not original:
            return own(self, *args, **kwargs)
        if len(args) + len(kwargs) == 1:
            x = args[0] if args else kwargs.get(input_name)  # type: ignore[arg-type]
        if type(x) is not Tensor or not (runner := self.__dict__.get(runner_attribute)):
            return own(self, *args, **kwargs)
        if not pays(runner, self, x):
            return for_small_inputs(self, x)
        try:
            # A hook from `register_backward_hook` sees the graph's last node: it must be PyTorch's.
            has_hooks = self._backward_hooks or _global_backward_hooks
            if not (has_hooks and self._get_backward_hooks()[1]):
                return runner(self, x)
        except ValueError:
            pass
        except UNEXPECTED as error:
            result = own(self, *args, **kwargs)  # which raises if the call is at fault
            warn_of_failure("runs a converted layer's own code", error)
            return result
        return own(self, *args, **kwargs)

    return forward
