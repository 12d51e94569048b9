"""Every job that has a peer, and the geometric mean of their ratios: python benchmarks/all_peers.py"""

from statistics import geometric_mean

import formats
import models
import speed
from timing import RATIOS, print_header, print_row

if __name__ == "__main__":
    speed.main([])
    models.main([])
    formats.main()
    print_header("Jobs", "Geometric mean", "At 2× or more", "Slower")
    ratios = list(RATIOS.values())
    print_row(
        [len(ratios), f"{geometric_mean(ratios):.2f}×", sum(one >= 2 for one in ratios), sum(one < 1 for one in ratios)]
    )
