"""PyTorch's layers with primnorm's forward passes, and `convert`.

Each class derives from the layer that it stands for and adds no state, so a layer is converted
by changing its class. The names stay too: some libraries pick out layers by name.
"""

from __future__ import annotations

from typing import Any, TypeVar

from torch import Tensor, nn

from primnorm.torch import _norms, _pools

Model = TypeVar("Model", bound=nn.Module)


class _Converted(nn.Module):
    def _get_name(self) -> str:
        return f"primnorm.{type(self).__name__}"


class _BatchNorm(_Converted, nn.modules.batchnorm._BatchNorm):
    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        running, momentum = (self.running_mean, self.running_var), self.momentum
        if self.training and not self.track_running_stats:
            running = None, None
        elif self.training and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if momentum is None:  # the plain average of all batches
                momentum = 1 / float(self.num_batches_tracked)
        from_batch = self.training or (running[0] is None and running[1] is None)
        return _norms.batch_norm(
            input, *running, self.weight, self.bias, from_batch, momentum or 0.0, self.eps
        )


class _MaxPool(_Converted, nn.modules.pooling._MaxPoolNd):
    _pool: Any

    def forward(self, input: Tensor) -> Any:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return self._pool(input, *window, self.ceil_mode, self.return_indices)


class _AvgPool(_Converted):
    _pool: Any

    def forward(self, input: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding
        divisor = () if isinstance(self, nn.AvgPool1d) else (self.divisor_override,)
        return self._pool(input, *window, self.ceil_mode, self.count_include_pad, *divisor)


class LayerNorm(_Converted, nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return _norms.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Converted, nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return _norms.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(_Converted, nn.GroupNorm):
    def forward(self, input: Tensor) -> Tensor:
        return _norms.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class BatchNorm1d(_BatchNorm, nn.BatchNorm1d):
    pass


class BatchNorm2d(_BatchNorm, nn.BatchNorm2d):
    pass


class BatchNorm3d(_BatchNorm, nn.BatchNorm3d):
    pass


class MaxPool1d(_MaxPool, nn.MaxPool1d):
    _pool = staticmethod(_pools.max_pool1d)


class MaxPool2d(_MaxPool, nn.MaxPool2d):
    _pool = staticmethod(_pools.max_pool2d)


class MaxPool3d(_MaxPool, nn.MaxPool3d):
    _pool = staticmethod(_pools.max_pool3d)


class AvgPool1d(_AvgPool, nn.AvgPool1d):
    _pool = staticmethod(_pools.avg_pool1d)


class AvgPool2d(_AvgPool, nn.AvgPool2d):
    _pool = staticmethod(_pools.avg_pool2d)


class AvgPool3d(_AvgPool, nn.AvgPool3d):
    _pool = staticmethod(_pools.avg_pool3d)


_REPLACEMENTS: dict[type, type] = {
    layer.__bases__[-1]: layer
    for layer in (
        *(LayerNorm, RMSNorm, GroupNorm, BatchNorm1d, BatchNorm2d, BatchNorm3d),
        *(MaxPool1d, MaxPool2d, MaxPool3d, AvgPool1d, AvgPool2d, AvgPool3d),
    )
}


def convert(model: Model) -> Model:
    """Make a model's norms and pools run on primnorm, in place.

    It converts the layers of exactly these classes of `torch.nn`: `LayerNorm`, `RMSNorm`,
    `GroupNorm`, and `BatchNorm`, `MaxPool` and `AvgPool` in one to three dimensions. Each stays the
    same object, with its parameters, buffers, hooks and mode. Subclasses may compute something
    else, so they are left alone.

    Parameters
    ----------
    model : torch.nn.Module
        A model, or a single layer.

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
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    for layer in model.modules():
        if replacement := _REPLACEMENTS.get(type(layer)):
            layer.__class__ = replacement
    return model
