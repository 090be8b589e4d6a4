"""Fits a line, to batches that worker processes load."""

import torch
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(1)
inputs = torch.randn(2048, 8)
batches = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), 64, num_workers=2)
model = torch.nn.Linear(8, 1)
optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(2):
    for given, wanted in batches:
        optimiser.zero_grad()
        torch.nn.functional.mse_loss(model(given), wanted).backward()
        optimiser.step()
print([round(weight, 2) for weight in model.weight[0].tolist()])
