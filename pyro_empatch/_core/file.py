"""The file: named tensors and a JSON header, written atomically, and checked when it is read."""

import glob
import json
import os
import shutil
import socket
import tempfile
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save as serialise
from torch import Tensor

from .tensors import Json, checksum

FORMAT = "pyro-empatch"
VERSION = 4
_LONGEST_HEADER = 10**8
Settings = dict[str, Json]
"""A file's JSON header, or part of it."""
Tensors = dict[str, Tensor]
Location = str | os.PathLike[str]
Contents = Literal["fit", "Conformal", "estimator"]
_READERS = {
    "fit": "pyro_empatch.load",
    "Conformal": "Conformal.load",
    "estimator": "its class's load",
}


def located(path: Location) -> Path:
    return Path(path).expanduser().resolve()


def require_writable(path: Location, contents: Contents = "fit") -> Path:
    target = located(path)
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file inside it.")
    if target.is_file() and target.stat().st_size:
        old = _header_of(target)
        if old is None or _contents_of(old) != contents:
            cause = (
                "pyro_empatch did not write it"
                if old is None
                else f"holds a saved {_contents_of(old)}"
            )
            raise FileExistsError(f"{path} exists, and {cause}. Choose another name, or delete it.")
    target.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=target.parent).close()
    return target


def _header_of(path: Path) -> Settings | None:
    """The header of a file that ``write`` made, even if its tensors are damaged."""
    with path.open("rb") as file, suppress(ValueError, KeyError, TypeError):
        size = min(int.from_bytes(file.read(8), "little"), _LONGEST_HEADER)
        metadata = json.loads(file.read(size))["__metadata__"]
        return json.loads(metadata["header"]) if metadata["format"] == FORMAT else None
    return None


def _contents_of(header: Settings) -> Contents:
    return header.get("contents", "fit")


def _is_whole(header: Settings) -> bool:
    return all(fit["backbone"] is None for fit in header.get("fits", ()))


def write(path: Location, tensors: Mapping[str, Tensor], header: Settings) -> None:
    """Replace ``path`` in one step, so that a reader sees the old file or the new one."""
    target = require_writable(path, _contents_of(header))
    old = _header_of(target) if target.is_file() else None
    if old is not None and _is_whole(old) and not _is_whole(header):
        raise FileExistsError(
            f"{path} holds a whole network, which a patch alone would need and would replace. "
            "Choose another name, or delete it."
        )
    plain = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    text = json.dumps(header)
    metadata = {"format": FORMAT, "version": str(VERSION), "header": text}
    metadata["sha256"] = checksum(plain, text)
    partial = _partial_file(target)
    try:
        with partial.open("wb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            file.write(serialise(plain, metadata))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _partial_file(target: Path) -> Path:
    """A name beside ``target`` that no other writer has. Killed writers' files are removed."""
    start = f".{target.name}.{socket.gethostname()}."
    for left in target.parent.glob(f"{glob.escape(start)}*.partial"):
        process = left.name.removeprefix(start).partition(".")[0]
        if process.isdecimal() and not psutil.pid_exists(int(process)):
            left.unlink(missing_ok=True)
    return target.with_name(f"{start}{os.getpid()}.{uuid.uuid4().hex[:8]}.partial")


def section(tensors: Mapping[str, Tensor], prefix: str) -> Tensors:
    """The tensors whose names start with ``prefix``, under the rest of their names."""
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def read_as_written(path: Location, contents: Contents = "fit") -> tuple[Tensors, Settings]:
    """A file's tensors, and its header with its ``version``."""
    if not located(path).is_file():
        raise FileNotFoundError(f"There is no file at {path}.")
    try:
        with safe_open(located(path), "pt") as file:
            metadata = file.metadata() or {}
            _check_origin(path, metadata)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        with located(path).open("rb") as raw:
            start = raw.read(9)
        if len(start) < 9 or start.endswith(b"{"):
            cause = "is truncated or damaged. Copy it again, or use an earlier file"
        else:
            cause = "is not a safetensors file, so pyro_empatch.save did not write it"
        raise ValueError(f"{path} {cause} ({error}).") from None
    text = metadata.get("header", "")
    if checksum(tensors, text) != metadata.get("sha256"):
        raise ValueError(
            f"{path} is damaged: its contents do not match its checksum. "
            "Copy it again, or use an earlier file."
        )
    if (held := _contents_of(header := json.loads(text))) != contents:
        raise ValueError(f"{path} holds a saved {held}. Open it with {_READERS[held]}.")
    return tensors, header | {"version": int(metadata["version"])}


def _check_origin(path: Location, metadata: Mapping[str, str]) -> None:
    version = metadata.get("version", "")
    if metadata.get("format") != FORMAT or not version.isdecimal():
        raise ValueError(
            f"{path} is a safetensors file, but not one that pyro_empatch.save wrote. "
            "Load plain weights into the network itself, before lifting it."
        )
    if int(version) > VERSION:
        raise ValueError(
            f"{path} has format version {version}, which is newer than the {VERSION} that this "
            "release reads. Upgrade pyro-empatch."
        )
