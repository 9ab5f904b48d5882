"""How this project calls torch.compile."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchtitan_mini.config.schema import CompileConfig

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


def compiler_for(config: CompileConfig, component: str) -> Compiler | None:
    """Whole graphs of fixed shapes only: what cannot be compiled is an error, never a quiet fall back to eager."""
    if not (config.enable and component in config.components):
        return None
    return lambda function: torch.compile(function, backend=config.backend, fullgraph=True, dynamic=False)


def compile_problems(config: CompileConfig, for_cpu: bool) -> Iterator[str]:
    if not config.enable:
        return
    if not config.components:
        yield "compile.components: is empty, so compile.enable would compile nothing"
    cxx = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    if config.backend != "inductor":
        if config.backend not in torch.compiler.list_backends(exclude_tags=()):
            yield f"compile.backend: torch has no back end {config.backend!r}. The usual one is inductor"
    elif for_cpu and not shutil.which(cxx):
        yield (
            f"compile.enable: compiling for a CPU needs a C++ compiler, and {cxx} was not found. "
            "Install one, name it in CXX, or pass --compile.no-enable"
        )
