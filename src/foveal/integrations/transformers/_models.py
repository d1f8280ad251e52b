"""Adapt the models whose own code looks at the implementation's name, when one of them is first set to foveal.

| The model's file has | Unadapted | So |
|---|---|---|
| A table of attention classes by name | It raises `KeyError` | The table gets an entry |
| A tower that packs its windows only for FlashAttention | Each window is a call | Its attention sees `FLASH_NAME` |
| An indexer that gives token indices only to eager attention | The mask is lost | The indexer sees "eager" |
"""

import functools
import inspect
import sys
from types import ModuleType
from typing import Any

import torch
import transformers

from ..pytorch import _hooks
from ._names import FLASH_NAME, NAME


def adapt_on_use() -> None:
    """Every model checks its implementation with this method, before it builds its layers and when it is switched."""
    check = transformers.PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(check)
    def check_and_adapt(model: Any, *args: Any, **kwargs: Any) -> str:
        if (name := check(model, *args, **kwargs)) == NAME:
            for cls in type(model).__mro__:
                if cls.__module__.startswith("transformers.models."):
                    _adapt(sys.modules[cls.__module__])
        return name

    transformers.PreTrainedModel.get_correct_attn_implementation = check_and_adapt


@functools.cache
def _adapt(file: ModuleType) -> None:
    for name, value in vars(file).items():
        if name.endswith("ATTENTION_CLASSES") and "eager" in value:
            # foveal's masks are eager attention's to any other reader.
            value[NAME] = functools.partial(_with_sdpa_on_foveal, value["sdpa"]) if "sdpa" in value else value["eager"]
        elif isinstance(value, type) and issubclass(value, torch.nn.Module) and value.__module__ == file.__name__:
            if name.endswith("Indexer") and _uses(value, "_attn_implementation"):
                _show_name(value, "eager")
            elif name.endswith("Attention") and _uses(value, "cu_seqlens", "is_flash_attention_requested"):
                _show_name(value, FLASH_NAME)


def _with_sdpa_on_foveal(cls: type[torch.nn.Module], *args: Any, **kwargs: Any) -> torch.nn.Module:
    _hooks.enable(module := cls(*args, **kwargs))
    return module


def _uses(cls: type[torch.nn.Module], *names: str) -> bool:
    """Whether the class's `forward` has all these variables, attributes or globals."""
    code = inspect.unwrap(cls.forward).__code__
    return {*code.co_varnames, *code.co_names}.issuperset(names)


def _show_name(cls: Any, name: str) -> None:
    """Let instances read `name` in their config wherever the rest of the model reads "foveal"."""

    def get(module: torch.nn.Module) -> Any:
        if "config" not in module.__dict__:
            raise AttributeError("config")
        config = module.__dict__["config"]
        return _RenamedConfig(config, name) if config._attn_implementation == NAME else config

    def put(module: torch.nn.Module, config: Any) -> None:
        module.__dict__["config"] = config

    cls.config = property(get, put)


class _RenamedConfig:
    def __init__(self, config: Any, name: str) -> None:
        self._config, self._attn_implementation = config, name

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_config"), name)
