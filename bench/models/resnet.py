"""ResNet-50, channels-last, with each batch norm, shortcut and ReLU as a fused function."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import primnorm as pn
from bench.formulas import Array
from bench.models import hub
from bench.models.ops import Ops

NAME = "microsoft/resnet-50"
PHOTO = "chelsea"  # a cat, shipped with scikit-image

# batch_norm's arguments, and their names in the checkpoint
_NORM = {"weight": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}


class ResNet50:
    def __init__(self, ops: Ops) -> None:
        self.ops, self.config = ops, hub.read_json(NAME, "config.json")
        self.preprocessing = hub.read_json(NAME, "preprocessor_config.json")
        self.weights = {
            name.removeprefix("resnet."): ops.reorder(w, "oihw", "hwio") if w.ndim == 4 else w
            for name, w in hub.read_weights(NAME).items()
        }
        library = ops.library

        def norm(
            x: Array, shortcut: Array | None = None, relu: bool = True, **params: Any
        ) -> Array:
            y: Array = library.batch_norm(x, **params, layout="hwc")
            y = y if shortcut is None else y + shortcut
            return np.maximum(y, 0) if relu else y

        self._norm = ops.fuse_norm(norm)

    def crop(self, photo: Array) -> Array:
        """The middle of an RGB photo, at the size that the model was trained on."""
        side = round(min(photo.shape[:2]) * self.preprocessing["crop_pct"])
        top, left = ((length - side) // 2 for length in photo.shape[:2])
        middle = photo[top : top + side, left : left + side]
        return pn.resize(middle, self.preprocessing["size"], method="cubic", layout="hwc")

    def label(self, photo: Array) -> str:
        return str(self.config["id2label"][str(self.logits(self.crop(photo)).argmax())])

    def logits(self, crop: Array) -> Array:
        """The scores of the classes for one uint8 image."""
        ops = self.ops
        mean, std = (255 * np.float32(self.preprocessing[k]) for k in ("image_mean", "image_std"))
        x = self._norm(crop, relu=False, mean=mean, var=std**2, eps=0)
        x = self._conv_norm(x, "embedder.embedder", 2)
        x = ops.max_pool(x, 3, 2, 1, layout="hwc")
        for stage, depth in enumerate(self.config["depths"]):
            for block in range(depth):
                stride = 2 if stage > 0 and block == 0 else 1
                x = self._bottleneck(x, f"encoder.stages.{stage}.layers.{block}", stride)
        features = ops.adaptive_avg_pool(x, 1, layout="hwc").reshape(-1)
        scores = ops.matmul(self.weights["classifier.1.weight"], features)
        return scores + self.weights["classifier.1.bias"]

    def _bottleneck(self, x: Array, name: str, stride: int) -> Array:
        shortcut = x
        if f"{name}.shortcut.convolution.weight" in self.weights:
            shortcut = self._conv_norm(x, f"{name}.shortcut", stride, relu=False)
        x = self._conv_norm(x, f"{name}.layer.0", 1)
        x = self._conv_norm(x, f"{name}.layer.1", stride)
        return self._conv_norm(x, f"{name}.layer.2", 1, shortcut=shortcut)

    def _conv_norm(self, x: Array, name: str, stride: int, **ending: Any) -> Array:
        x = self._convolve(x, self.weights[f"{name}.convolution.weight"], stride)
        params = {arg: self.weights[f"{name}.normalization.{key}"] for arg, key in _NORM.items()}
        return self._norm(x, **params, **ending)

    def _convolve(self, x: Array, kernel: Array, stride: int) -> Array:
        """One matmul, with a row for each window of the image."""
        side, channels = kernel.shape[0], kernel.shape[-1]
        if side > 1:
            x = np.pad(x, [(side // 2, side // 2)] * 2 + [(0, 0)])
        if side > 1 or stride > 1:
            windows = sliding_window_view(x, (side, side), (0, 1))[::stride, ::stride]
            x = self.ops.transpose(windows, (0, 1, 3, 4, 2))
        height, width = x.shape[:2]
        y = self.ops.matmul(x.reshape(height * width, -1), kernel.reshape(-1, channels))
        return y.reshape(height, width, channels)
