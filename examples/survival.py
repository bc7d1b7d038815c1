"""Censored survival times, under Cox's loss and under a Weibull likelihood of your own."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxens as je


def weibull(log_rate, y, log_shape):
    time, event = y
    log_cumulative_hazard = jnp.exp(log_shape) * (jnp.log(time) + log_rate)
    log_hazard = log_cumulative_hazard + log_shape - jnp.log(time)
    return jnp.exp(log_cumulative_hazard) - event * log_hazard


def concordance(risk, time, event):
    """Of the pairs in which one row is known to fail first, the share in which it has the higher risk."""
    fails_first = event[:, None] & (time[:, None] < time[None])
    return (np.sign(risk[:, None] - risk[None])[fails_first].mean() + 1) / 2


rng = np.random.default_rng(0)
X = rng.normal(size=(2000, 4))
lifetime, dropout = rng.weibull(1.5, 2000) * np.exp(np.abs(X[:, 1]) - X[:, 0]), rng.exponential(5, 2000)
time, event = np.minimum(lifetime, dropout), lifetime < dropout

for loss in je.losses.cox(), je.losses.custom(weibull, params=np.log(1.5)):
    model = je.fit(jax.random.key(0), je.boosting(je.stump()), X[:1000], (time[:1000], event[:1000]), loss=loss)
    print(f"concordance {concordance(model(X[1000:]), time[1000:], event[1000:]):.3f} under {loss}")
