"""The settings with which Sphinx builds the manual as a site."""

project = "rl4reason"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["README.md"]  # It is the table of contents for GitHub.
html_theme = "furo"
myst_heading_anchors = 3
default_role = "literal"
autodoc_member_order = "bysource"
napoleon_use_ivar = True
