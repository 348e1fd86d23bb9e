"""Sphinx's settings. The top of the repository is the source, so that links work in both places."""

project = "pyro-empatch"
extensions = ["myst_parser"]
root_doc = "docs/contents"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*"]
myst_heading_anchors = 3
