"""A bitonic sorting network in registers.

Of V vectors, lane l of vector v is wire l * V + v. Most exchanges are between near wires, which are
then in the same lane of two vectors, and need no shuffle.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from stook.ir import Builder, Value


def sorted_vectors(k: Builder, vectors: Sequence[Value]) -> Sequence[Value]:
    """The same numbers, rising through the vectors laid end to end. There are 2**n of those."""
    for level in range((len(vectors) * vectors[0].type.lanes).bit_length() - 1):
        mirror = (2 << level) - 1  # meets each sorted run with the next one reversed
        for flipped in (mirror, *(1 << bit for bit in reversed(range(level)))):
            vectors = list(_exchanged(k, vectors, flipped))
    for _ in range(len(vectors).bit_length() - 1):
        vectors = list(_interleaved(k, vectors))
    return vectors


def median(k: Builder, a: Value, b: Value, c: Value) -> Value:
    return k.max(k.min(a, b), k.min(k.max(a, b), c))


def sorted_bitonic(k: Builder, vector: Value) -> Value:
    """The network's last level alone, for lanes that rise and then fall."""
    for bit in reversed(range(vector.type.lanes.bit_length() - 1)):
        (vector,) = _exchanged(k, [vector], 1 << bit)
    return vector


def _exchanged(k: Builder, vectors: Sequence[Value], flipped: int) -> Iterator[Value]:
    """Wires whose numbers differ by the bits `flipped` meet, and the lower gets the smaller."""
    lanes = range(vectors[0].type.lanes)
    lane_bits, vector_bits = divmod(flipped, len(vectors))
    for number, own in enumerate(vectors):
        other = vectors[number ^ vector_bits]
        if not lane_bits:
            yield (k.min if number < number ^ vector_bits else k.max)(own, other)
            continue
        other = k.shuffle(other, [lane ^ lane_bits for lane in lanes])
        sides = [lane if lane < lane ^ lane_bits else len(lanes) + lane for lane in lanes]
        yield k.blend(k.min(own, other), k.max(own, other), sides)


def _interleaved(k: Builder, vectors: Sequence[Value]) -> Iterator[Value]:
    """A perfect shuffle of the first half with the second."""
    half, lanes = len(vectors) // 2, vectors[0].type.lanes
    order = [lane + side for lane in range(lanes) for side in (0, lanes)]
    for first, second in zip(vectors[:half], vectors[half:], strict=True):
        yield k.blend(first, second, order[:lanes])
        yield k.blend(first, second, order[lanes:])
