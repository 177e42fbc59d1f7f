"""What a node imports once, before it forks workers for torch.

The first optimizer or `DistributedDataParallel` would import this in each worker, for a second.
"""

import torch._dynamo  # noqa: F401
