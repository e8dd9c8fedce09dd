"""Trains as torch's guide to CUDA graphs does, with the optimizer captured: graph_steps.py STEPS REPLAYS"""

import sys

import torch

steps, replays = map(int, sys.argv[1:])
model, x = torch.nn.Linear(8, 1).cuda(), torch.ones(4, 8).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=1)
start = model.bias.item()


def train():
    optimizer.zero_grad()
    model(x).mean().backward()
    optimizer.step()


side = torch.cuda.Stream()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    for _ in range(steps):
        train()
torch.cuda.current_stream().wait_stream(side)
optimizer.zero_grad()  # so that the graph makes the gradients in its own memory
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    train()
for _ in range(replays):
    graph.replay()
if (updates := round(start - model.bias.item())) != steps + replays:  # the bias's gradient is 1
    sys.exit(f"the device made {updates} updates, not {steps + replays}")
