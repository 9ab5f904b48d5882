"""The shape rules that torch lacks for some of its fused optimizer kernels.

DTensor works out an operator's result on fake tensors. Without a rule, torch runs the real kernel on zeros of the
whole, unsharded shapes: in its first step, every rank would allocate 16 bytes for each parameter of the model.
"""

from functools import cache

import torch

KERNELS = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")


@cache
def register_shape_rules() -> None:
    for name in KERNELS:
        kernel = getattr(torch.ops.aten, name)
        for form in (kernel.default, kernel.tensor_lr):
            if not form.has_kernel_for_dispatch_key(torch.DispatchKey.Meta):
                # They work in place, and return nothing.
                torch.library.register_fake(form, lambda *_, **__: None)
