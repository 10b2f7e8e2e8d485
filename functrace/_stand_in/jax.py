"""What `import jax` finds in a process that was started under `python -m functrace`."""

import sys

from functrace import _stand_in

if __name__ == "jax":
    _stand_in.install()
    sys.modules["jax"] = _stand_in.counterpart("jax")
