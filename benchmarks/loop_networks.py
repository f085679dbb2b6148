"""Networks that go through their input a step at a time. Each takes [1, length, FEATURES]."""

import torch
from torch import Tensor, nn

FEATURES = 80


class Tagger(nn.Module):
    """Two bidirectional LSTM layers, and a label for each step."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(FEATURES, hidden, num_layers=2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * hidden, 40)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(x)[0])


class Gated(nn.Module):
    """A GRU's cell written out in a loop, whose outputs are gathered in a list."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.hidden = hidden
        self.given, self.recalled = nn.Linear(FEATURES, 3 * hidden), nn.Linear(hidden, 3 * hidden)

    def forward(self, x: Tensor) -> Tensor:
        n, outputs = self.hidden, []
        h = torch.zeros(x.size(0), n)
        for step in range(x.size(1)):
            given, recalled = self.given(x[:, step]), self.recalled(h)
            reset = torch.sigmoid(given[:, :n] + recalled[:, :n])
            update = torch.sigmoid(given[:, n : 2 * n] + recalled[:, n : 2 * n])
            h = (1 - update) * torch.tanh(given[:, 2 * n :] + reset * recalled[:, 2 * n :]) + update * h
            outputs.append(h)
        return torch.stack(outputs, 1)


class Integrator(nn.Module):
    """Euler's method on a perceptron that the input drives. Only the last state is kept."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.field = nn.Sequential(nn.Linear(2 * FEATURES, hidden), nn.Tanh(), nn.Linear(hidden, FEATURES))

    def forward(self, x: Tensor) -> Tensor:
        state = x[:, 0]
        for step in range(x.size(1)):
            state = state + 0.01 * self.field(torch.cat([state, x[:, step]], 1))
        return state
