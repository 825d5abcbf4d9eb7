"""Wrote exported_3.pt2, run with the package at commit e55c758: format version 3.

Never run it again with a later package.
"""

from pathlib import Path

import torch

import primnorm.torch as pnt


class Model(torch.nn.Module):
    def forward(self, x, weight):
        x = pnt.group_norm(x, 2, weight, post_ops="relu")
        x = pnt.batch_norm(x, weight.detach(), weight.detach() ** 2)
        x = pnt.avg_pool2d(pnt.max_pool2d(x, 3, 1, 1), 2)
        x, indices = pnt.max_pool2d(
            pnt.batch_norm(x, None, None, training=True), 2, return_indices=True
        )
        return pnt.rms_norm(pnt.layer_norm(x, (2, 4)), (4,), weight), indices


torch.manual_seed(0)
inputs = torch.randn(2, 4, 8, 16), torch.rand(4) + 1
program = torch.export.export(Model(), inputs)
for node in program.graph.nodes:
    node.meta.pop("stack_trace", None)  # which has paths
torch.export.save(program, Path(__file__).with_name("exported_3.pt2"))
