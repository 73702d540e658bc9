"""A PyTorch classifier of two spirals, on two replicas of a two-stage pipeline."""

import torch
from torch import nn

from ipusim import poptorch


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(2, 32), nn.Tanh())
        self.second = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 2))

    def forward(self, points, labels=None):
        logits = self.second(self.first(points))
        return logits if labels is None else nn.functional.cross_entropy(logits, labels)


def spirals(count):
    labels, radius = torch.randint(2, (count,)), 0.5 + 2 * torch.rand(count)
    angle = 2 * radius + torch.pi * labels
    return radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), labels


def main():
    torch.manual_seed(0)
    model = Classifier()
    poptorch.BeginBlock(model.second, ipu_id=1)
    options = poptorch.Options().replicationFactor(2).deviceIterations(8)
    options.Training.gradientAccumulation(4)
    data = torch.utils.data.TensorDataset(*spirals(2048))
    loader = poptorch.DataLoader(options, data, batch_size=4, shuffle=True)
    trainer = poptorch.trainingModel(model, options, poptorch.optim.Adam(model.parameters(), 0.02))
    for _ in range(10):
        for points, labels in loader:
            trainer(points, labels)

    points, labels = spirals(256)
    accuracy = (model(points).argmax(1) == labels).float().mean().item()
    print(trainer.report())
    print(f"Accuracy, in eager PyTorch with the trained weights: {accuracy:.0%}")
    assert accuracy > 0.95


if __name__ == "__main__":
    main()
