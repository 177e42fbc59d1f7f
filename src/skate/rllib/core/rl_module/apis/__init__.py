"""What algorithms need from a module besides actions."""

from skate.rllib.core.rl_module.apis.value_function_api import ValueFunctionAPI

__all__ = ["ValueFunctionAPI"]
