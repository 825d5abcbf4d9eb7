"""That primnorm never crashes, hangs, corrupts memory or goes wrong inside somebody's program.

calls      one catalogue of calls, which reaches every kernel and storage type
oracle     checks the result of any call against the reference
pages      arrays beside protected pages, and the sweeps that use them
isolation  runs a function in a new interpreter
"""

import pytest

pytest.register_assert_rewrite("tests.safety.oracle", "tests.safety.pages")
