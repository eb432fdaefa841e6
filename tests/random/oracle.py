"""What a seed gives, one row at a time, in Python's own integers."""

import hashlib
import itertools
from fractions import Fraction

TURN, STAGE = 2**40, 2**60


def philox(counter, key):
    for _ in range(10):
        high0, low0 = divmod(0xD2511F53 * counter[0], 2**32)
        high1, low1 = divmod(0xCD9E8D57 * counter[2], 2**32)
        counter = high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0
        key = (key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32
    return list(counter)


def split(number, bits, count):
    return [number >> (bits * i) & (2**bits - 1) for i in range(count)]


class Call:
    """One call of a generator whose seed is one int."""

    def __init__(self, seed, number=0):
        digest = hashlib.blake2b(
            hex(seed).encode(), digest_size=16, person=b"stook stream"
        ).digest()
        key, origin = (
            int.from_bytes(part, "little", signed=True) for part in (digest[:8], digest[8:])
        )
        self.key, self.origin = split((key >> 1) + number, 32, 2), (origin | -(2**63)) & -4
        self.redraws = 0

    def bits(self, counter, place):
        words = philox(split(place, 32, 2) + split(counter, 32, 2), self.key)
        return sum(word << 32 * i for i, word in enumerate(words))

    def below(self, counter, place, bounds, per_block):
        """Each word gives one number below the product of its bounds, and that their digits."""
        bits, each = (64, 1) if per_block == 2 else (32, per_block // 4)
        for turn in itertools.count():
            numbers, is_fair = [], True
            words = split(self.bits(counter, place + turn * TURN), bits, 128 // bits)
            for word, first in zip(words, range(0, len(bounds), each), strict=False):
                span = bounds[first] * (bounds[first + 1] if each == 2 else 1)
                number, rest = divmod(word * span, 2**bits)
                numbers += divmod(number, bounds[first + 1]) if each == 2 else [number]
                is_fair &= rest >= 2**bits % span
            if is_fair:
                return numbers
            self.redraws += 1

    def picks(self, row, count, n, bound):
        per_block = 8 if n <= 2**12 else 4 if n <= 2**24 else 2
        for block in range(-(-count // per_block)):
            positions = range(block * per_block, (block + 1) * per_block)
            numbers = self.below(self.origin + row, block, [*map(bound, positions)], per_block)
            yield from zip(range(positions.start, count), numbers, strict=False)

    def permutation(self, row, n):
        items = list(range(n))
        for i, j in self.picks(row, n, n, lambda i: i + 1):
            items[i], items[j] = items[j], items[i]
        return items

    def distinct(self, row, n, k):
        moved, drawn = {}, []
        for i, offset in self.picks(row, k, n, lambda i: max(n - i, 1)):
            drawn.append(moved.get(i + offset, i + offset))
            moved[i + offset] = moved.get(i, i)
        return drawn

    def integers(self, low, high, count):
        per_block = 4 if high - low <= 2**24 else 2
        first, numbers = self.origin % 2**64 // per_block, []
        for block in range(-(-count // per_block)):
            numbers += self.below(first + block, 0, [high - low] * per_block, per_block)
        return [low + number for number in numbers[:count]]

    def subset(self, row, n, size):
        counter, taken, still_open = self.origin + row, set(), list(range(n))

        def toss(heads):
            nonlocal still_open
            if len(taken) + len(heads) <= size:
                taken.update(heads)
                heads = set(still_open) - heads
            still_open = sorted(heads)

        for turn in itertools.takewhile(lambda _: len(still_open) > 64, itertools.count()):
            blocks = [self.bits(counter, 2 * STAGE + turn * TURN + b) for b in range(n // 128 + 1)]
            toss({item for item in still_open if blocks[item // 128] >> item % 128 & 1})
        slots, width = {item: i for i, item in enumerate(still_open)}, 16 << (n > 16) + (n > 32)
        for place in itertools.takewhile(lambda _: len(taken) < size, itertools.count(STAGE)):
            for coins in split(self.bits(counter, place), width, 128 // width):
                toss({item for item in still_open if coins >> slots[item] & 1})
        return [int(item in taken) for item in range(n)]

    def uniform_mask(self, row, n):
        return self.subset(row, n, self.below(self.origin + row, 0, [n + 1], 4)[0])

    def shapley_mask(self, row, n):
        choices, j = (n - 1).bit_length() << 16, None
        for turn in itertools.count():
            for half in split(self.bits(self.origin + row, turn * TURN), 64, 2):
                word, bits = split(half, 32, 2)
                choice, rest = divmod(word * choices, 2**32)
                if rest < 2**32 % choices:
                    continue
                if j is None:
                    least, real, step = 2 ** (choice >> 16), 0, Fraction(1)
                    j, flips = least + bits % least, bits >> 31
                step /= 2**16
                real += choice % 2**16 * step
                if j >= n or real * j >= least:
                    j = None
                elif (real + step) * j <= least:
                    return self.subset(row, n, n - j if flips else j)
