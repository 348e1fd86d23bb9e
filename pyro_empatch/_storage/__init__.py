"""The file format, which ``docs/files.md`` describes."""

from .file import Location, located, read, require_writable, write
from .packing import pack, unpack
