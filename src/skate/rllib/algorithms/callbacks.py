"""RLlib's earlier name for the base of callbacks."""

from skate.rllib.callbacks.callbacks import RLlibCallback

DefaultCallbacks = RLlibCallback
