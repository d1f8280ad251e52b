"""Check that all ranks make the same call. Ranks that differ would hang, or compute something wrong."""

import json
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._transfer import staging_device

_DESCRIPTION_BYTES = 2048

_checked: weakref.WeakKeyDictionary[dist.ProcessGroup, set[tuple[str, str]]] = weakref.WeakKeyDictionary()


def check_agreement(
    function: str, describe: Callable[[], dict[str, Any]], group: dist.ProcessGroup, device: torch.device, always: bool
) -> None:
    """Raise on every rank if their descriptions differ. This waits for the device.

    Unless `always`, only a function's first call on a group is checked. To check each call that is new to a rank would
    hang, since the same call may be an old one to the others.
    """
    done, key = _checked.setdefault(group, set()), (function, device.type)
    if group.size() == 1 or (key in done and not always):
        return
    text = json.dumps({"the function": function} | {name: str(value) for name, value in describe().items()})
    own = torch.tensor(list(text.encode().ljust(_DESCRIPTION_BYTES)), dtype=torch.uint8, device="cpu")
    own = own.to(staging_device(device, group))
    gathered = [torch.empty_like(own) for _ in range(group.size())]
    dist.all_gather(gathered, own, group)
    first, *others = (json.loads(bytes(description.tolist())) for description in gathered)
    for rank, other in enumerate(others, 1):
        for name, value in first.items():
            if other.get(name) != value:
                raise ValueError(
                    f"every rank must call {function} alike, but {name} is {value} on rank 0 of the group "
                    f"and {other.get(name)} on rank {rank}"
                )
    done.add(key)


def described_shard(shard: Tensor, dim: int = 1) -> str:
    sizes: list[Any] = list(shard.shape)
    sizes[dim] = "tokens"
    return f"{shard.dtype} ({', '.join(map(str, sizes))})"


def described_offsets(offsets: Tensor) -> str:
    return f"{described_integers(offsets.tolist())} on {offsets.device.type}"


def described_integers(values: list[int]) -> str:
    return str(values) if len(values) <= 8 else f"{len(values)} integers with checksum {_checksum(str(values))}"


def described_function(graph: str) -> str | None:
    return f"a function with checksum {_checksum(graph)}" if graph else None


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode()):x}"
