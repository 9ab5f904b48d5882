"""What the fork server imports once, so that no rank has to."""

import gc
import importlib
import pkgutil

import torchtitan_mini

LIBRARIES = [
    "pytest",
    "torch.distributed.checkpoint",
    # A first compilation would import these.
    "torch._inductor.compile_fx",
    "torch._inductor.codegen.cpp",
    "torch._inductor.codegen.cpp_wrapper_cpu",
    "torch.export._trace",
    "torch.utils.cpp_extension",
]

gc.set_threshold(50_000)
for module in pkgutil.walk_packages(torchtitan_mini.__path__, "torchtitan_mini."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
for name in LIBRARIES:
    importlib.import_module(name)
