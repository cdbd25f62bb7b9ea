"""Reading another toolkit's `torch.save` file without importing or calling anything that it names."""

import pickle
import tarfile
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from earful.experiment.checkpoint import DamagedCheckpoint, unless_damaged

_NEEDED_FOR_TENSORS = {
    ("collections", "OrderedDict"): OrderedDict,
    ("torch._utils", "_rebuild_tensor_v2"): torch._utils._rebuild_tensor_v2,
    ("torch._utils", "_rebuild_parameter"): torch._utils._rebuild_parameter,
}


class _Inert:
    """Stands in for every other class or function, and only keeps what it is given."""

    arguments: tuple[Any, ...]
    state: Any
    entries: dict[Any, Any]

    def __new__(cls, *arguments: Any, **_: Any) -> "_Inert":
        self = super().__new__(cls)
        self.arguments = arguments
        self.state = None
        self.entries = {}
        return self

    def __call__(self, *arguments: Any) -> "_Inert":
        return _Inert(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, item: Any) -> None:
        self.entries[len(self.entries)] = item


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _NEEDED_FOR_TENSORS.get((module, name), _Inert)


def read_pickle(path: Path) -> dict[str, Any]:
    restricted = SimpleNamespace(
        __name__=__name__,
        Unpickler=_Unpickler,
        load=lambda file, **options: _Unpickler(file, **options).load(),
    )

    def load() -> object:
        if _bypasses_the_unpickler(path):
            return None
        return torch.load(path, "cpu", restricted, weights_only=False)

    content = unless_damaged(path, load)
    if not isinstance(content, dict):
        raise DamagedCheckpoint(path)
    return content


def _bypasses_the_unpickler(path: Path) -> bool:
    """`torch.load` runs TorchScript archives, and unpacks tar files."""
    with path.open("rb") as file:
        if file.read(4) == b"PK\x03\x04":
            return "constants.pkl" in torch._C.PyTorchFileReader(str(path)).get_all_records()
    return tarfile.is_tarfile(path)


def plain(value: Any) -> Any:
    """Turn argparse namespaces, OmegaConf nodes, enums and other objects into dictionaries and values."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if not isinstance(value, _Inert):
        return value
    if isinstance(value.state, dict):
        return plain(value.state.get("_content", value.state.get("_val", value.state)))
    return plain(value.entries) if value.entries else plain(next(iter(value.arguments), None))
