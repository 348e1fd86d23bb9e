"""Rewrite the tables in the README and docs from benchmarks/results.

python -m benchmarks.report
"""

import argparse
import re
from pathlib import Path

from . import tables
from .deep import tables as deep_tables
from .posteriors import tables as posterior_tables
from .retrofit import tables as retrofit_tables
from .tabular import tables as tabular_tables

ROOT = Path(__file__).parent.parent
TABLES = tables.TABLES | deep_tables.TABLES | posterior_tables.TABLES
TABLES |= tabular_tables.TABLES | retrofit_tables.TABLES
MARKED = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def filled(page: str) -> str:
    return MARKED.sub(lambda match: f"{match[1]}{TABLES[match[2]]()}\n{match[3]}", page)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        page.write_text(filled(page.read_text()))


if __name__ == "__main__":
    main()
