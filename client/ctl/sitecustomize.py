"""`mtierctl fit` puts this first on PYTHONPATH, so that Python runs it as it starts.

Any Python must be able to, even Python 2.
"""

import os
import sys

if sys.version_info >= (3, 7):  # noqa: UP036
    __import__("mtier_startup")

# The sitecustomize that this one hides now runs in its place. If there is none, Python ignores the
# ImportError, as it would have.
here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
this_module = sys.modules.pop(__name__)  # Python 2 empties a module that has no reference
__import__(__name__)
