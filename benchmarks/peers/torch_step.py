"""The same FFM under `torch.compile`, with fused Adam. Needs PyTorch."""

import numpy as np
import torch

from ffm_model.config.rows import Rows
from ffm_model.models.weights import Weights, get_pair_scale, make_factorization_weights
from ffm_model.training.optimizer import TrainingState

_LEARNING_RATE = 0.01


class TorchBackend:
    """The back-end methods that `time_epochs` calls."""

    def __init__(self, state: TrainingState, batch_size: int) -> None:
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._average = [
            torch.tensor(array, device=self._device) for array in state.weights.values()
        ]
        self._weights = [torch.nn.Parameter(array.clone()) for array in self._average]
        self._optimizer = torch.optim.Adam(self._weights, _LEARNING_RATE, fused=True)
        self._batch_size = batch_size
        self._num_fields = state.weights["latent"].shape[1]
        ones = torch.ones(self._num_fields, self._num_fields, device=self._device)
        self._pair_mask = ones.triu(1) * get_pair_scale(self._num_fields)
        self._compiled = torch.compile(self._compute_loss, dynamic=False)

    def load(self, rows: Rows) -> list[torch.Tensor]:
        """Copies ids and labels to the device."""
        arrays = rows.ids.reshape(rows.num_rows, -1), rows.labels
        return [torch.tensor(array, device=self._device) for array in arrays]

    def train(self, loaded: list[torch.Tensor], order: np.ndarray) -> float:
        """Trains on the rows that `order` lists, and waits for the device."""
        indices = torch.tensor(order, device=self._device)
        batches = (array[indices].split(self._batch_size) for array in loaded)
        for ids, labels in zip(*batches, strict=True):
            self._optimizer.zero_grad()
            loss = self._compiled(ids, labels)
            loss.backward()
            self._optimizer.step()
        return loss.item()

    def update_average(self, fraction: float) -> None:
        """Moves the average a `fraction` of the way to the current weights."""
        for average, current in zip(self._average, self._weights, strict=True):
            average.lerp_(current.detach(), fraction)

    def average(self) -> Weights:
        """Returns the average."""
        return make_factorization_weights(*(array.cpu().numpy() for array in self._average))

    def _compute_loss(self, ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        bias, linear, latent = self._weights
        vectors = latent[ids]  # [batch, num_fields, num_fields, k]
        pairs = ((vectors * vectors.transpose(1, 2)).sum(3) * self._pair_mask).sum((1, 2))
        logits = bias + linear[ids].sum(1) + pairs
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, labels)
