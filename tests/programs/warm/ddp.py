"""An ordinary job, whose optimizer imports torch._dynamo. It prints its result, and what it had to load."""

import json
import sys

import torch
import torch.distributed as dist

executed = []
sys.addaudithook(lambda event, details: event == "exec" and executed.append(str(details[0])))
dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
was_there = "torch._dynamo" in sys.modules
optimizer = torch.optim.AdamW(model.parameters())
model(torch.rand(2, 4) + dist.get_rank()).square().sum().backward()
optimizer.step()
compiled = torch.compile(lambda x: x * 2, backend="eager")(model.module.weight)
loaded = any("/sympy/__init__.py" in code for code in executed)
print(json.dumps({"result": [was_there, compiled.tolist(), torch.rand(1).item()], "loaded_sympy": loaded}))
dist.destroy_process_group()
