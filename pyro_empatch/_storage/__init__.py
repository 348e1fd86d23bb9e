"""The file format, which ``docs/files.md`` describes."""

from .file import Location, fingerprint, read, remove_leftovers, write
from .packing import pack, unpack
