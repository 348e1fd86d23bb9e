"""Sphinx's settings. The top of the repository is the source, so that links work in both places."""

project = "pyro-empatch"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
root_doc = "docs/contents"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*"]
myst_heading_anchors = 2
autodoc_inherit_docstrings = False
autodoc_default_options = {
    "members": True,
    "member-order": "bysource",
    # What the package's own parts call, and what scikit-learn adds.
    "exclude-members": "bind, check_targets, cool, heads, inputs, log_likelihood, nll, output_axis,"
    "parts, read, targets, tensor_of, set_fit_request, set_predict_request, set_score_request,"
    "choose, ending, numbered_batches, trial",
}
autodoc_typehints = "none"
