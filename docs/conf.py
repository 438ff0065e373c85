"""Sphinx settings. The build needs no network."""

import doctest

import mepenal

project = "mepenal"
release = mepenal.__version__

extensions = [
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.doctest",
    "sphinx.ext.mathjax",
    "sphinx-mathjax-offline",
    "matplotlib.sphinxext.plot_directive",
    "numpydoc",
]
exclude_patterns = ["_build"]
default_role = "py:obj"

autodoc_typehints = "none"
autodoc_member_order = "bysource"
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"

doctest_default_flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
# Examples that need the Framingham data are skipped without it, so that nothing is downloaded.
doctest_global_setup = """
import os
no_framingham = not os.path.exists(os.path.join(os.getenv("MEPENAL_DATA", ""), "framingham.rda"))
"""

plot_include_source = True
plot_html_show_source_link = False
plot_html_show_formats = False
plot_formats = [("png", 110)]
plot_rcparams = {"figure.figsize": (6.4, 3), "figure.constrained_layout.use": True}
plot_apply_rcparams = True

html_theme = "furo"
html_title = f"mepenal {release}"
html_static_path = ["_static"]
html_css_files = ["manual.css"]
html_show_copyright = False
html_copy_source = False
