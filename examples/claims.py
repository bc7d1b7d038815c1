"""Claim frequency: exposure as an offset, a monotone constraint, SHAP values, and a model that is saved and reloaded.

The policies are simulated, so the true rates are known. It writes to the folder given, or to the current one.
"""

import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.metrics import mean_poisson_deviance

import jaxens as je

folder, rng, n = Path(sys.argv[1] if len(sys.argv) > 1 else "."), np.random.default_rng(0), 30_000
BODIES = {"coupe": 0.5, "estate": -0.2, "hatchback": 0.0, "pickup": 0.3, "saloon": -0.1}
policies = pd.DataFrame(
    {
        "driver age": rng.integers(18, 85, n),
        "body": rng.choice(list(BODIES), n),
        "value in $": np.where(rng.random(n) < 0.1, np.nan, rng.lognormal(9.8, 0.5, n)),
        "in a city": rng.random(n) < 0.4,
    }
)
rates = np.exp(-1.8 + 1.2 * np.exp((18 - policies["driver age"]) / 12) + policies.body.map(BODIES))
rates *= np.where(policies["in a city"], 1.5, 1)
years = rng.uniform(0.1, 1, n)
claims, train, test = rng.poisson(rates * years), slice(20_000), slice(20_000, None)

booster = je.gradient_boosting(n_rounds=500, max_depth=2, patience=20, monotone={"driver age": -1})
loss, offset = je.losses.poisson(), np.log(years)
model = je.fit(jax.random.key(0), booster, policies[train], claims[train], loss=loss, offset=offset[train])

for name, expected in {
    "one rate for all": years[test] * claims[train].sum() / years[train].sum(),
    "the model": model(policies[test], offset=offset[test]),
    "the true rates": (years * rates)[test],
}.items():
    print(f"{name:16} deviance {mean_poisson_deviance(claims[test], expected):.4f}")

sample = policies[test][:500]
by_age = je.explain.partial_dependence(model, sample, "driver age")  # without an offset: claims a year
print("The rate never rises with age:", (np.diff(by_age.individual) <= 0).all())

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
je.plot.partial_dependence(by_age, ax=left).set_ylabel("claims a year")
je.plot.shap_summary(je.explain.shap_values(model, sample), ax=right).set_xlabel("effect on the log of the rate")
figure.savefig(folder / "claims.png")

je.save(model, folder / "claims.npz")
print("The same after loading:", np.array_equal(je.load(folder / "claims.npz")(sample), model(sample)))
