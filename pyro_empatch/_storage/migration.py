"""Bring the header of a file of an earlier format version up to the present one."""

from .._fits import Settings


def migrate(header: Settings, version: int) -> Settings:
    """``header``, with what its ``version`` left unsaid."""
    for fit in header["fits"]:
        guide = fit["guide"]
        if version < 2:
            fit["data"] = {"columns": [], "rows": {}}
            guide["shared"] = []
        if version < 3:  # A spread that was left to the data still is, if gains carry it.
            has_gains = any(name.endswith("_in_gain") for name in guide.get("patch", ()))
            guide["adaptive"] = [guide.pop("spread", None) is not None and has_gains] * 2
    if version < 3 and "training" in header:
        recipe = header["training"]["recipe"]
        recipe.pop("per_example", None)  # Its default has changed, and the file's own is loaded.
        recipe.setdefault("held-out data", None)
    return header
