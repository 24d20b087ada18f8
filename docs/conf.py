"""The site: python bootstrap.py docs"""

from lapis_snn import __version__ as release  # noqa: F401

project = "lapis-snn"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = project
html_show_copyright = False

myst_heading_anchors = 3
myst_enable_extensions = ["deflist"]
# The notebooks hold their outputs; .ci/run executes them against the installed wheel.
nb_execution_mode = "off"
nb_output_stderr = "remove"
nb_merge_streams = True

default_role = "py:obj"
add_module_names = False
toc_object_entries_show_parents = "hide"
napoleon_use_ivar = True
autodoc_default_options = {"members": True, "exclude-members": "extra_repr"}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
# lava-dl cannot share an environment with the other hosts.
autodoc_mock_imports = ["lava"]
