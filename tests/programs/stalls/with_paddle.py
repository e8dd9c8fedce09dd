import paddle.distributed as dist

# isort: split
import scenarios

dist.init_parallel_env()
scenarios.run(dist, dist.get_rank())
