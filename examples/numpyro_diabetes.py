"""Which of ten measurements predict the course of diabetes? A horseshoe regression, by NumPyro.

This is an ordinary JAX program: run it with `python -m functrace examples/numpyro_diabetes.py`.

The 442 patients' records install with scikit-learn. They are from Efron, Hastie, Johnstone and
Tibshirani (2004), Least Angle Regression, Annals of Statistics 32(2).
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from matplotlib.figure import Figure
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from numpyro.infer import MCMC, NUTS, Predictive
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

NAMES = ["age", "sex", "body mass index", "blood pressure", "total cholesterol", "LDL", "HDL"]
NAMES += ["cholesterol / HDL", "log triglycerides", "blood sugar"]
CHAINS = 4
PERCENTILES = 5, 50, 95


def model(features, outcome=None):
    """The prior shrinks most effects to nearly zero, and leaves the large ones alone."""
    overall = numpyro.sample("overall", dist.HalfNormal(0.2))
    with numpyro.plate("measurements", features.shape[1]):
        own = numpyro.sample("own", dist.HalfCauchy(1.0))
        unscaled = numpyro.sample("unscaled", dist.Normal())
    # No scale exceeds 1, which keeps the tails light enough to sample (Piironen and Vehtari, 2017).
    scale = overall * own / jnp.hypot(1, overall * own)
    effects = numpyro.deterministic("effects", scale * unscaled)
    mean = numpyro.sample("intercept", dist.Normal()) + features @ effects
    noise = numpyro.sample("noise", dist.HalfNormal())
    numpyro.sample("outcome", dist.Normal(mean, noise), obs=outcome)


def plot_posterior(path, effects, least_squares, predicted, observed):
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    low, middle, high = np.percentile(effects, PERCENTILES, axis=0)
    left.errorbar(middle, NAMES, xerr=[middle - low, high - middle], fmt="o", label="posterior")
    left.plot(least_squares, NAMES, "x", color="C1", label="least squares")
    left.axvline(0, color="gray", linewidth=0.8)
    left.set(title="Effects, with 90% intervals", xlabel="outcome per standard deviation")
    left.invert_yaxis()
    left.legend()
    low, middle, high = predicted[:, order := np.argsort(predicted[1])]
    right.fill_between(middle, low, high, alpha=0.25, label="90% predictive interval")
    right.plot(middle, observed[order], ".", color="black", label="held-out patient")
    right.set(title="Disease after one year", xlabel="predicted", ylabel="observed")
    right.legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1000, help="in each chain")
    parser.add_argument("--plot", default="numpyro_diabetes.png")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.samples < 10:
        parser.error("--samples must be at least 10")

    split = train_test_split(*load_diabetes(return_X_y=True, scaled=False), random_state=0)
    train_x, test_x, train_y, test_y = split
    train_x, test_x = ((x - train_x.mean(0)) / train_x.std(0) for x in (train_x, test_x))
    centre, spread = train_y.mean(), train_y.std()
    print(f"fitting {len(train_y)} patients, with {jax.__name__} on {jax.devices()[0]}")

    sampling_key, predicting_key = jax.random.split(jax.random.key(options.seed))
    mcmc = MCMC(
        NUTS(model, target_accept_prob=0.99),
        num_warmup=options.samples,
        num_samples=options.samples,
        num_chains=CHAINS,
        chain_method="vectorized",
        progress_bar=False,
    )
    mcmc.run(sampling_key, jnp.asarray(train_x), jnp.asarray((train_y - centre) / spread))
    chains = np.asarray(mcmc.get_samples(group_by_chain=True)["effects"])
    print(f"divergences: {mcmc.get_extra_fields()['diverging'].sum()}")
    print(f"largest R-hat: {split_gelman_rubin(chains).max():.3f}")
    print(f"least effective sample size: {effective_sample_size(chains).min():.0f}")

    draws = Predictive(model, mcmc.get_samples())(predicting_key, jnp.asarray(test_x))["outcome"]
    predicted = centre + spread * np.percentile(np.asarray(draws), PERCENTILES, axis=0)
    least_squares = np.linalg.lstsq(train_x, train_y - centre)[0]
    plot_posterior(options.plot, spread * np.concatenate(chains), least_squares, predicted, test_y)
    inside = (predicted[0] < test_y) & (test_y < predicted[2])
    print(f"held-out patients within their 90% interval: {inside.mean():.3f}")


if __name__ == "__main__":
    main()
