"""What a tagger sees on each side of a passage, as in FLERT (Schweter and Akbik, 2020)."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Surrounded:
    """A slice of a text's tokens, and how many of those before and after it are read with it.

    A separator stands between it and each side that has any, as a headline has no full stop.
    """

    own: "slice[int, int, None]"
    before: int
    after: int

    @property
    def lead(self) -> int:
        return self.before + bool(self.before)

    def __len__(self) -> int:
        return self.lead + self.own.stop - self.own.start + self.after + bool(self.after)

    def tokens(self, ids: list[int], separator: int) -> list[int]:
        start, stop = self.own.start, self.own.stop
        left = [*ids[start - self.before : start], separator] if self.before else []
        right = [separator, *ids[stop : stop + self.after]] if self.after else []
        return [*left, *ids[self.own], *right]


def surround(own: slice, length: int, reach: int, room: int) -> Surrounded:
    """With up to `reach` tokens a side, of a text of `length`, in at most `room` tokens in all."""
    side = max(min(reach, (room - (own.stop - own.start)) // 2 - 1), 0)
    return Surrounded(own, min(side, own.start), min(side, length - own.stop))
