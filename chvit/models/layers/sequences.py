"""How the rows of a flat token matrix [T, D] group into sequences, and attend within them."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from chvit.errors import InputError
from chvit_kernels import varlen_attention
from chvit_kernels.attention import cls_attention
from chvit_kernels.attention.lengths import Lengths
from chvit_kernels.axial_attention import axial_attention
from chvit_kernels.axial_attention.layout import Axes
from chvit_kernels.axial_attention.reference import sees
from chvit_kernels.runtime import to_device, wide

NO_AXIAL_DROPOUT = 'axial attention has no attention dropout; set attn_drop_rate=0, or use attention="full"'


class Sequences(Protocol):
    """All that the Encoder knows of a layout. There are B sequences, and one or more of them make an image."""

    @property
    def images(self) -> int: ...

    def image_of_row(self, rows: Tensor) -> Tensor:
        """For rows [T, ...], the image of each: int64 [T]. Drop-path is drawn per image."""

    def first(self, rows: Tensor) -> Tensor:
        """The first row of each sequence: [T, ...] -> [B, ...]."""

    def attend(self, qkv: Tensor, scale: float, dropout: float, needed: Tensor | None = None) -> Tensor:
        """[T, 3, H, d] -> [T, H, d]. Sequences whose drop-path factors `needed` [T] are 0 may come out as zeros."""

    def attend_first(self, q: Tensor, kv: Tensor, scale: float) -> Tensor:
        """The first rows' queries [B, H, d], and kv [T, 2, H, d] -> [B, H, d]."""

    def batches(self, rows: Tensor) -> list[Tensor]:
        """Rows [T, ...] as dense batches [b, L, ...], in order and without the padding."""


class Axial(NamedTuple):
    """Each sequence is `extra` rows, then planes of as many rows as its entry in `patches`, int32 [B]."""

    patches: Tensor
    patches_host: Tensor
    extra: int

    @classmethod
    def equal(cls, images: int, patches: int, extra: int, device: torch.device) -> "Axial":
        on_device, on_host = (torch.full((images,), patches, dtype=torch.int32, device=at) for at in (device, "cpu"))
        return cls(on_device, on_host, extra)

    def then(self, other: "Axial") -> "Axial":
        return Axial(
            torch.cat([self.patches, other.patches]), torch.cat([self.patches_host, other.patches_host]), self.extra
        )


class Isolated(NamedTuple):
    """Each plane is a sequence. Image i has the sequences `members[i]`, int64 [images, m] with -1 for none, and
    sequence s is of image `owners[s]`. One that only pads a plan is no image's member."""

    members: Tensor
    owners: Tensor

    def mean(self, by_sequence: Tensor) -> Tensor:
        """[S, D] -> [images, D]"""
        real = (self.members >= 0)[..., None]
        own = by_sequence.index_select(0, self.members.clamp(min=0).flatten()).unflatten(0, self.members.shape)
        return (own.where(real, 0).sum(1, dtype=wide(own.dtype)) / real.sum(1)).to(own.dtype)

    def then(self, other: "Isolated") -> "Isolated":
        later = torch.where(other.members < 0, -1, other.members + self.owners.shape[0])
        most = max(self.members.shape[1], later.shape[1])
        members = torch.cat([F.pad(each, (0, most - each.shape[1]), value=-1) for each in (self.members, later)])
        return Isolated(members, torch.cat([self.owners, other.owners + self.members.shape[0]]))


class Packed(NamedTuple):
    """One sequence per image, of any lengths, end to end. Rows past the last are padding.

    Image i is sequence `sequence_of[i]`. That is None for a dense batch, whose rows are [B, L, D] flattened. With
    `axial`, a patch token attends only to the extra rows, to its plane and to its patch in the other planes. With
    `isolated`, an image has a sequence for each plane, and `sequence_of` is None.
    """

    cu_seqlens: Tensor
    cu_seqlens_host: Tensor
    max_seqlen: int
    sequence_of: Tensor | None = None
    axial: Axial | None = None
    isolated: Isolated | None = None
    grid: tuple[int, ...] = ()  # the rows and columns of each sequence, where it is patches alone

    @classmethod
    def equal(cls, images: int, length: int, device: torch.device) -> "Packed":
        on_device, on_host = (torch.arange(images + 1, dtype=torch.int32, device=at) * length for at in (device, "cpu"))
        return cls(on_device, on_host, length)

    def by_image(self, by_sequence: Tensor) -> Tensor:
        if self.isolated is not None:
            return self.isolated.mean(by_sequence)
        return by_sequence if self.sequence_of is None else by_sequence.index_select(0, self.sequence_of)

    def owners(self) -> Tensor:
        """The image of each sequence: int64 [S]."""
        if self.isolated is not None:
            return self.isolated.owners
        return self.numbers() if self.sequence_of is None else self.sequence_of.argsort()

    def numbers(self) -> Tensor:
        """The sequence of each image: int64 [B]."""
        return self.by_image(torch.arange(self.images, device=self.cu_seqlens.device))

    @property
    def images(self) -> int:
        return self.cu_seqlens.shape[0] - 1 if self.isolated is None else self.isolated.members.shape[0]

    def image_of_row(self, rows: Tensor) -> Tensor:
        opens = torch.zeros(rows.shape[0], dtype=torch.int64, device=rows.device)
        return self.owners()[opens.index_fill(0, self.cu_seqlens[1:-1].long(), 1).cumsum(0)]

    def first(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self.cu_seqlens[:-1])

    def attend(self, qkv: Tensor, scale: float, dropout: float, needed: Tensor | None = None) -> Tensor:
        if self.axial is not None:
            if dropout:
                raise InputError(NO_AXIAL_DROPOUT)
            return axial_attention(
                qkv, self.cu_seqlens, self.max_seqlen, self.axial.patches, extra=self.axial.extra, scale=scale,
                cu_seqlens_host=self.cu_seqlens_host, patches_host=self.axial.patches_host,
            )  # fmt: skip
        edges, host = (self.cu_seqlens, self.max_seqlen), self.cu_seqlens_host
        return varlen_attention(qkv, *edges, scale=scale, dropout=dropout, cu_seqlens_host=host, needed=needed)

    def layout(self, rows: int) -> Lengths | Axes:
        """As the kernels' backends take it, for a tensor of `rows` rows."""
        op = "varlen_attention" if self.axial is None else "axial_attention"
        lengths = Lengths(op, self.cu_seqlens.contiguous(), self.cu_seqlens_host, rows, self.max_seqlen)
        return lengths if self.axial is None else Axes(lengths, *self.axial)

    def attend_first(self, q: Tensor, kv: Tensor, scale: float) -> Tensor:
        return cls_attention(q, kv, self.cu_seqlens, scale=scale, cu_seqlens_host=self.cu_seqlens_host)

    def batches(self, rows: Tensor) -> list[Tensor]:
        lengths = self.cu_seqlens_host.diff().tolist()
        if len(set(lengths)) > 1:
            return [part[None] for part in rows[: sum(lengths)].split(lengths)]
        return [rows[: sum(lengths)].unflatten(0, (len(lengths), lengths[0] if lengths else self.max_seqlen))]

    def masked(self, rows: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each sequence of an axial layout as [1, L, ...], with bool [L, L] of the keys that each query sees."""
        assert self.axial is not None
        found, lengths = [], self.cu_seqlens_host.diff().tolist()
        for own, patches in zip(rows[: sum(lengths)].split(lengths), self.axial.patches_host.tolist(), strict=True):
            place = torch.arange(len(own), device=rows.device)
            found.append((own[None], sees(place[:, None], place, patches, self.axial.extra)))
        return found

    def unpack(self, rows: Tensor) -> Tensor | list[Tensor]:
        """[T, D] as [B, L, D]; or, where lengths differ, as a list of [L, D]. Isolated planes are an entry each."""
        if self.isolated is not None:
            members = self.isolated.members
            return self._replace(sequence_of=members[members >= 0], isolated=None).unpack(rows)
        if self.sequence_of is None:
            return rows.unflatten(0, (self.images, self.max_seqlen))
        batches = self.batches(rows)
        if len(batches) == 1:
            return self.by_image(batches[0])
        return [batches[sequence][0] for sequence in self.sequence_of.tolist()]


def pack(tokens: Tensor) -> tuple[Tensor, Packed]:
    """[B, L, D] as rows [T, D] and their sequences."""
    return tokens.flatten(0, 1), Packed.equal(tokens.shape[0], tokens.shape[1], tokens.device)


def join(
    parts: Sequence[tuple[Tensor, Packed]], order: Sequence[int] | None = None, padded: bool = False
) -> tuple[Tensor, Packed]:
    """Rows with their sequences, end to end. `order` numbers their images, where they are not in order.

    With `padded`, parts may end in padding, and all of it is moved to the end.
    """
    if len(parts) == 1 and order is None:
        return parts[0]
    rows, (edges, host_edges, _, _, axial, isolated, _) = parts[0]
    numbers = [] if isolated else [parts[0][1].numbers()]
    for more, sequences in parts[1:]:
        before, rows = rows.shape[0], torch.cat([rows, more])
        if padded:
            at = torch.arange(rows.shape[0], device=rows.device)
            shifted = (at + (before - edges[-1])).clamp(max=rows.shape[0] - 1)
            rows = rows.index_select(0, torch.where(at < edges[-1], at, shifted))
        if isolated is not None and sequences.isolated is not None:
            isolated = isolated.then(sequences.isolated)
        else:
            numbers.append(sequences.numbers() + (edges.shape[0] - 1))
        edges = torch.cat([edges, sequences.cu_seqlens[1:] + edges[-1]])
        host_edges = torch.cat([host_edges, sequences.cu_seqlens_host[1:] + host_edges[-1]])
        if axial is not None and sequences.axial is not None:
            axial = axial.then(sequences.axial)
    sequence_of = torch.cat(numbers) if numbers else None
    if order is not None:
        caller = torch.tensor(order, device="cpu")
        place = to_device(caller.argsort(), rows.device)
        if isolated is not None:
            isolated = Isolated(isolated.members[place], to_device(caller, rows.device)[isolated.owners])
        sequence_of = None if sequence_of is None else sequence_of[place]
    return rows, Packed(edges, host_edges, max(own.max_seqlen for _, own in parts), sequence_of, axial, isolated)
