"""Prints the indices of Python's DistributedSampler: a line of options and indices a case."""

import itertools

from torch.utils.data import DistributedSampler

for size, ranks, seed, epoch, shuffle, drop in itertools.product(
    (2, 7, 12, 301), (1, 2, 3, 8), (0, 2**40 + 5), (0, 3), (0, 1), (0, 1)
):
    if drop and size < ranks:
        continue
    for rank in range(ranks):
        sampler = DistributedSampler(range(size), ranks, rank, bool(shuffle), seed, bool(drop))
        sampler.set_epoch(epoch)
        print(size, ranks, rank, seed, epoch, shuffle, drop, *sampler)
