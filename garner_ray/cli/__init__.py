"""The `garner` command."""

import os

from garner_ray.threads import WAIT_WITHOUT_SPINNING

# Thread pools read these variables when they load, so set them before NumPy is imported.
os.environ.update(WAIT_WITHOUT_SPINNING | os.environ)
