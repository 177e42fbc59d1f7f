"""Submitting jobs to a cluster over HTTP, under the module path that Ray uses."""

from skate.jobs.client import JobSubmissionClient
from skate.jobs.models import DriverInfo, JobDetails, JobErrorType, JobInfo, JobStatus, JobType

__all__ = [
    "DriverInfo",
    "JobDetails",
    "JobErrorType",
    "JobInfo",
    "JobStatus",
    "JobSubmissionClient",
    "JobType",
]
