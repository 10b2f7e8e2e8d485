"""What `import jax` finds in a child of a process in which functrace stands in for JAX."""

import sys

from functrace._jax_compat import stand_in

if __name__ == "jax":
    sys.modules["jax"] = sys.modules["functrace"]
    stand_in.install()
    stand_in.counterpart("jax")
