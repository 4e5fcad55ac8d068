"""Attention over several sets of keys, kept in fp32 as a running maximum and sums."""

from typing import NamedTuple

import torch
from torch import Tensor

_HUGE = 256
"""Kernels correct the rounding of an LSE from a little above this."""


class Merged(NamedTuple):
    """The maximum and the total stay apart, since a huge LSE would lose the total."""

    sums: Tensor
    largest: Tensor
    total: Tensor

    @classmethod
    def of_nothing(cls, q: Tensor, v: Tensor) -> "Merged":
        sums = q.new_zeros((*q.shape[:3], v.shape[3]), dtype=torch.float32)
        lowest = torch.finfo(torch.float32).min
        return cls(sums, sums.new_full(q.shape[:3], lowest), sums.new_zeros(q.shape[:3]))

    def add(self, out: Tensor, lse: Tensor, sink: Tensor | None = None) -> None:
        """In place. The part includes `sink`, which has been added already."""
        largest = torch.maximum(self.largest, lse)
        kept, weight = (self.largest - largest).exp(), (lse - largest).exp()
        self.sums.mul_(kept[..., None]).addcmul_(out, weight[..., None])
        self.total.mul_(kept).add_(weight if sink is None else weight - (sink - largest).exp())
        self.largest.copy_(largest)

    def out(self) -> Tensor:
        return self.sums * self._normaliser()[..., None]

    def lse(self) -> Tensor:
        return self.largest + self.total.log()

    def has_huge_rows(self) -> bool:
        return bool(((self.largest.abs() > _HUGE) & (self.total > 0)).any())

    def gradients_of_part(
        self, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Those of a part's output and LSE, from the whole's."""
        weight = (lse - self.largest).exp() * self._normaliser()
        lead = (dout * (out - self.out())).sum(-1)
        of_lse = weight * (lead if dlse is None else lead + dlse)
        return (dout * weight[..., None]).to(dout.dtype), of_lse

    def _normaliser(self) -> Tensor:
        return torch.where(self.total == 0, 0, self.total.reciprocal())
