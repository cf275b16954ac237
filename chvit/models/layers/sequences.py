"""How the rows of a flat token matrix [T, D] group into sequences, and attend within them."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from chvit_kernels import varlen_attention
from chvit_kernels.attention import cls_attention


class Sequences(Protocol):
    """All that the Encoder knows of a layout. There are B sequences, and one or more of them make an image."""

    @property
    def images(self) -> int: ...

    def image_of_row(self, rows: Tensor) -> Tensor:
        """For rows [T, ...], the image of each: int64 [T]. Drop-path is drawn per image."""

    def first(self, rows: Tensor) -> Tensor:
        """The first row of each sequence: [T, ...] -> [B, ...]."""

    def attend(self, qkv: Tensor, scale: float, dropout: float) -> Tensor:
        """[T, 3, H, d] -> [T, H, d]"""

    def attend_first(self, q: Tensor, kv: Tensor, scale: float) -> Tensor:
        """The first rows' queries [B, H, d], and kv [T, 2, H, d] -> [B, H, d]."""


class Packed(NamedTuple):
    """One sequence per image, of any lengths, end to end. Rows past the last are padding."""

    cu_seqlens: Tensor
    cu_seqlens_host: Tensor
    max_seqlen: int

    @classmethod
    def equal(cls, images: int, length: int, device: torch.device) -> "Packed":
        on_device, on_host = (torch.arange(images + 1, dtype=torch.int32, device=at) * length for at in (device, "cpu"))
        return cls(on_device, on_host, length)

    @property
    def images(self) -> int:
        return self.cu_seqlens.shape[0] - 1

    def image_of_row(self, rows: Tensor) -> Tensor:
        opens = torch.zeros(rows.shape[0], dtype=torch.int64, device=rows.device)
        return opens.index_fill(0, self.cu_seqlens[1:-1].long(), 1).cumsum(0)

    def first(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self.cu_seqlens[:-1])

    def attend(self, qkv: Tensor, scale: float, dropout: float) -> Tensor:
        return varlen_attention(
            qkv, self.cu_seqlens, self.max_seqlen, scale=scale, dropout=dropout, cu_seqlens_host=self.cu_seqlens_host
        )

    def attend_first(self, q: Tensor, kv: Tensor, scale: float) -> Tensor:
        return cls_attention(q, kv, self.cu_seqlens, scale=scale, cu_seqlens_host=self.cu_seqlens_host)

    def split(self, rows: Tensor) -> tuple[Tensor, ...]:
        """The rows of each sequence."""
        lengths = self.cu_seqlens_host.diff().tolist()
        return rows[: sum(lengths)].split(lengths)
