"""Writes sales.csv and feeds/: python data/simulate.py"""

from pathlib import Path

import numpy as np
import polars as pl

ELASTICITIES = {"bread": -0.5, "butter": -1.0, "cereal": -1.5, "coffee": -2.0, "juice": -2.5, "wine": -3.0}

rng = np.random.default_rng(1)
product, store, week = np.indices((len(ELASTICITIES), 20, 52)).reshape(3, -1)
price, promo = rng.choice([1.99, 2.49, 2.99, 3.49, 3.99], week.size), (rng.random(week.size) < 0.2).astype(int)
demand = np.exp(rng.normal(0, 0.5, 20)[store] + 0.3 * np.sin(week / 8) + 0.4 * promo)
demand *= (price / 3) ** np.array(list(ELASTICITIES.values()))[product]
sales = {
    "product": np.array(list(ELASTICITIES))[product],
    "store": store + 1,
    "week": week + 1,
    "price": price,
    "promo": promo,
    "units": rng.poisson(demand * rng.gamma(4, 1 / 4, week.size)),
}
pl.DataFrame(sales).write_csv(Path(__file__).with_name("sales.csv"))

for region, slope in {"east": -2, "north": -3, "west": -4}.items():
    directory = Path(__file__).with_name("feeds") / region
    directory.mkdir(parents=True, exist_ok=True)
    for month in ("2026-01", "2026-02"):
        store, price = np.repeat([1, 2], 15), rng.integers(5, 15, 30)
        units = (80 + slope * price + rng.normal(0, 2, 30)).round().astype(int)
        pl.DataFrame({"store": store, "price": price, "units": units}).write_csv(directory / f"{month}.csv")
