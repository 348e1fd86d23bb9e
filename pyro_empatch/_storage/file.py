"""The container: named tensors and a JSON header, written atomically and checked on reading."""

import glob
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from .._data import fingerprint
from .._fits import Settings
from .migration import migrate

FORMAT = "pyro-empatch"
VERSION = 3

Location = str | os.PathLike[str]


def located(path: Location) -> Path:
    return Path(path).expanduser().resolve()


def require_writable(path: Location) -> Path:
    target = located(path)
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file inside it.")
    target.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=target.parent).close()
    return target


def write(path: Location, tensors: Mapping[str, Tensor], header: Settings) -> None:
    """Replace ``path`` in one step, so that a reader sees the old file or the new one."""
    target = require_writable(path)
    plain = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    text = json.dumps(header)
    metadata = {"format": FORMAT, "version": str(VERSION), "header": text}
    metadata["sha256"] = fingerprint(plain, text)
    for leftover in target.parent.glob(f".{glob.escape(target.name)}.*.partial"):
        if not _is_running(leftover.suffixes[-2][1:]):  # Its writer was killed.
            leftover.unlink(missing_ok=True)
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        _write_whole(partial, save(plain, metadata), target)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _write_whole(path: Path, content: bytes, like: Path) -> None:
    """On Linux the file has no name until it is whole, so a process that is killed leaves none."""
    try:
        handle, named = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666), False
    except (AttributeError, OSError):
        handle, named = os.open(path, os.O_CREAT | os.O_TRUNC | os.O_WRONLY, 0o666), True
    with os.fdopen(handle, "wb") as file:
        own = path if named else Path(f"/proc/self/fd/{handle}")
        if like.exists():
            shutil.copymode(like, own)
        file.write(content)
        file.flush()
        os.fsync(handle)
        if not named:  # Only with a directory's descriptor does Python follow the link.
            os.link(own, path, src_dir_fd=handle, follow_symlinks=True)


def _is_running(pid: str) -> bool:
    return pid.isdecimal() and Path("/proc", pid).exists()


def read(path: Location) -> tuple[dict[str, Tensor], Settings]:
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
    if fingerprint(tensors, text) != metadata.get("sha256"):
        raise ValueError(
            f"{path} is damaged: its contents do not match its checksum. "
            "Copy it again, or use an earlier file."
        )
    return tensors, migrate(json.loads(text), int(metadata["version"]))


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
