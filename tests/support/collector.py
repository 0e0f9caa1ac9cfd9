"""Imported before torch. Its import makes millions of objects that stay, and no garbage."""

import gc

gc.disable()
