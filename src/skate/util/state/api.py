"""Ray has the functions of `util.state` here too."""

from skate.util import state

__getattr__ = state.__getattribute__
