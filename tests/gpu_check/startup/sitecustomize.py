"""Takes fastgat's compiled modules from the folders in FASTGAT_CHECKED_BUILD, and from nowhere else.

Python runs this at its start, so it also reaches the workers that tests and benchmarks start. A dozen builds
can then be in use at once, and one that is missing is never replaced by an older one in the checkout.
"""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec


class CheckedBuild:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in ("fastgat._cpu", "fastgat._cuda"):
            return None
        folders = os.environ["FASTGAT_CHECKED_BUILD"].split(os.pathsep)
        if spec := PathFinder.find_spec(name, folders):
            return spec
        raise ImportError(f"it is not in {' or '.join(folders)}", name=name)


sys.meta_path.insert(0, CheckedBuild)

# This file hides the installation's own, which may set up its paths.
_others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
if _hidden := PathFinder.find_spec("sitecustomize", _others):
    _hidden.loader.exec_module(module_from_spec(_hidden))
