"""What `import jax` finds in a process that was started under `python -m functrace`."""

import sys

from functrace._jax_compat import stand_in

if __name__ == "jax":
    stand_in.install()
    sys.modules["jax"] = stand_in.counterpart("jax")
