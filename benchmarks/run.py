"""Usage: python run.py [training] [peers] [cached] [memory] [shapes]

Prints one table. Every ratio is of figures taken in this run, so leave the machine otherwise idle.
"""

import sys

import cached
import memory
import peers
import shapes
import training
from bench import clicks, run_cold

SECTIONS = {"training": training, "peers": peers, "cached": cached, "memory": memory, "shapes": shapes}


def main(names: list[str]) -> int:
    if not set(names) <= set(SECTIONS):
        sys.exit(__doc__)
    run_cold(clicks(1000, 1) / "csv.yaml")  # creates Prefect's database, which a user waits for only once
    print("| Measure | Shardmill | Compared with | Result | Floor | Met |\n|---|---|---|---|---|---|")
    met = True
    for name in names or SECTIONS:
        for row in SECTIONS[name].rows():
            print(row, flush=True)
            met &= row.met
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
