"""Builds the package that pyproject.toml describes. Beam's --setup_file also takes this file."""

import setuptools

setuptools.setup()
