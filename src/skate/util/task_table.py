"""The cluster's record of its tasks, which can be read, written and followed."""

from skate.api.task_table import (
    Reference,
    Subscription,
    TaskRecord,
    UnknownTask,
    add_task,
    get_task,
    list_tasks,
    update_task,
)
from skate.runtime.journal import Described

__all__ = [
    "Described",
    "Reference",
    "Subscription",
    "TaskRecord",
    "UnknownTask",
    "add_task",
    "get_task",
    "list_tasks",
    "update_task",
]
