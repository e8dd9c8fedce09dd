"""The port at which the tasks of a Slurm step meet, which each works out for itself."""

# Below the kernel's ephemeral ports, and below 29400 and 29500, which launchers use by default.
_FIRST_PORT, _PORTS = 15000, 13999
# The number of ports is prime, and these strides keep neighbouring jobs and their steps far apart.
_JOB_STRIDE, _REQUEUE_STRIDE = 8652, 3001


def store_port(job: int, step: int, requeues: int) -> int:
    return _FIRST_PORT + (job * _JOB_STRIDE + requeues * _REQUEUE_STRIDE + step) % _PORTS
