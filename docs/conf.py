"""Sphinx's settings for `make docs`."""

import swin_det

project = "swin_det"
release = swin_det.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinxarg.ext"]
html_theme = "furo"
html_show_copyright = False

myst_heading_anchors = 3  # so that links to headings work as they do on GitHub
smartquotes = False  # or a flag's two hyphens would become a dash
default_role = "code"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
autodoc_preserve_defaults = True
napoleon_use_ivar = True
