"""Estimates the delay distribution from right-truncated delays.

A conversion is in the data only if its delay is at most its row's age, so long delays are
under-represented. The Lynden-Bell estimator corrects that with reverse-time hazards: among the
conversions with `delay <= knot <= age`, the fraction in the bin that ends at the knot. It assumes
no shape and no constant conversion rate. Where too few rows are old enough for it, an exponential
or log-normal density extends the distribution to the end of the attribution window.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ffm_model.config.delays import SECONDS_PER_DAY, DelayDistribution, Observation
from ffm_model.models.delays.conversions import Conversions

# A hazard is measured from at least this many conversions, if the data has them.
_MIN_RISK_SET_SIZE = 200
# The tail is fitted to the delays above this fraction of the longest that is measured. Immediate
# conversions usually follow another distribution.
_TAIL_START_FRACTION = 1 / 8


class _BinnedDelays(NamedTuple):
    """For each conversion: the first knot at or above its delay, and the last at or below its age.

    `weights` has mean 1.
    """

    delay_bins: np.ndarray
    age_bins: np.ndarray
    weights: np.ndarray


def estimate_distribution(
    samples: Iterable[tuple[Conversions, Observation]],
    attribution_days: float,
    fallback: DelayDistribution | None = None,
) -> DelayDistribution | None:
    """Returns the distribution of the delays in `samples`, or `fallback` if they have none.

    Args:
        samples: The conversions of each input, with its observation time.
        attribution_days: The longest delay that counts as a conversion.
        fallback: An earlier estimate. It supplies the delays that `samples` cannot measure.
    """
    knots = _make_knots(attribution_days)
    binned = _bin_delays(samples, knots)
    if not len(binned.weights):
        return fallback
    risk_set_sizes = _sum_risk_sets(binned, np.ones(len(binned.weights)), len(knots))
    min_size = _MIN_RISK_SET_SIZE
    if not fallback:
        min_size = min(min_size, risk_set_sizes.max() / 2)
    measured_knots = np.flatnonzero(risk_set_sizes >= min_size)
    if not len(measured_knots):
        return fallback
    last_knot = measured_knots[-1]

    head = _estimate_lynden_bell(binned, last_knot)
    if fallback:
        tail = fallback.get_arrived_fractions(knots[last_knot:])
        head *= tail[0]
        fractions = np.concatenate([head, tail[1:]])
    else:
        fractions = np.concatenate([head, _extrapolate_tail(binned, knots, head)])
    fractions /= fractions[-1]
    return DelayDistribution(
        delay_days=tuple(knots),
        fractions=tuple(fractions),
        conversion_count=len(binned.weights),
        extrapolated_fraction=1 - fractions[last_knot],
    )


def _make_knots(attribution_days: float) -> np.ndarray:
    """Returns knots in days. They include whole days, at which times without a clock fall."""
    minutes = np.array([0, 1, 2, 5, 10, 20, 40])
    hours = np.concatenate([minutes / 60, np.arange(1, 24), np.arange(24, 7 * 24, 6)])
    days = np.concatenate([hours / 24, np.arange(7, attribution_days)])
    return np.append(days[days < attribution_days], attribution_days)


def _bin_delays(
    samples: Iterable[tuple[Conversions, Observation]], knots: np.ndarray
) -> _BinnedDelays:
    """Bins the conversions, without those whose bin had not ended at the observation time."""
    columns = [np.zeros((3, 0))]
    for conversions, observation in samples:
        delays = (conversions.event_times - conversions.times) / SECONDS_PER_DAY
        ages = (observation.get_times(conversions.times) - conversions.times) / SECONDS_PER_DAY
        columns.append(np.stack([delays, ages, conversions.weights]))
    delays, ages, weights = np.concatenate(columns, axis=1)
    delay_bins = np.searchsorted(knots, delays, side="left")
    age_bins = np.searchsorted(knots, ages, side="right") - 1
    is_complete = delay_bins <= age_bins
    weights = weights[is_complete]
    if len(weights):
        weights = weights / weights.mean()
    return _BinnedDelays(delay_bins[is_complete], age_bins[is_complete], weights)


def _sum_risk_sets(binned: _BinnedDelays, weights: np.ndarray, knot_count: int) -> np.ndarray:
    """Returns, for each knot, the total of `weights` with `delay <= knot <= age`."""
    entering = np.bincount(binned.delay_bins, weights, knot_count)[:knot_count]
    leaving = np.bincount(binned.age_bins + 1, weights, knot_count)[:knot_count]
    return np.cumsum(entering - leaving)


def _estimate_lynden_bell(binned: _BinnedDelays, last_knot: int) -> np.ndarray:
    """Returns the distribution function at knots 0 to `last_knot`, scaled to end at 1."""
    knot_count = last_knot + 1
    arrivals = np.bincount(binned.delay_bins, binned.weights, knot_count)[:knot_count]
    risk_sets = _sum_risk_sets(binned, binned.weights, knot_count)
    hazards = np.divide(arrivals, risk_sets, out=np.zeros(knot_count), where=arrivals > 0)
    ratios = np.clip(1 - hazards[1:], 0, 1)
    return np.append(np.cumprod(ratios[::-1])[::-1], 1.0)


def _extrapolate_tail(binned: _BinnedDelays, knots: np.ndarray, head: np.ndarray) -> np.ndarray:
    """Returns the distribution function at the knots after those of `head`, on its scale."""
    last_knot = len(head) - 1
    start_knot = np.searchsorted(knots, knots[last_knot] * _TAIL_START_FRACTION, side="right") - 1
    fitted_mass = 1 - head[start_knot]
    tail_size = len(knots) - len(head)
    if not tail_size or not fitted_mass:
        return np.ones(tail_size)

    is_fitted = binned.delay_bins > start_knot
    widths = np.diff(knots[start_knot:])
    delay_counts, age_counts = (
        np.bincount(bins[is_fitted] - start_knot - 1, binned.weights[is_fitted], len(widths))
        for bins in (binned.delay_bins, binned.age_bins)
    )
    centers = (knots[start_knot:-1] + widths / 2) / knots[last_knot]
    exponential_basis = centers[None]
    log_normal_basis = np.stack([np.log(centers) ** 2, np.log(centers)])
    _, log_densities = min(
        (
            _fit_log_density(basis, widths, delay_counts, age_counts)
            for basis in (exponential_basis, log_normal_basis)
        ),
        key=lambda fit: fit[0],
    )
    # Whatever the fit says, the density is not allowed to rise where nothing was measured.
    measured_count = last_knot - start_knot
    log_densities[measured_count - 1 :] = np.minimum.accumulate(log_densities[measured_count - 1 :])
    cumulative = np.cumsum(np.exp(log_densities - log_densities.max()) * widths)
    scaled = cumulative[measured_count:] / cumulative[measured_count - 1]
    return head[start_knot] + fitted_mass * scaled


def _fit_log_density(
    basis: np.ndarray, widths: np.ndarray, delay_counts: np.ndarray, age_counts: np.ndarray
) -> tuple[float, np.ndarray]:
    """Fits `log density = coefficients @ basis` by maximum likelihood, given `delay <= age`.

    Args:
        basis: [coefficients, bins]. The first coefficient is at most 0, so that the density decays.
        widths: The width of each bin.
        delay_counts, age_counts: The conversions whose delay, and whose age, is in each bin.

    Returns:
        The Bayesian information criterion, and the unnormalized log density of each bin.
    """
    from scipy.optimize import minimize  # Slow to import, and only a delayed label needs it.

    conversion_count = delay_counts.sum()

    def compute_loss(coefficients: np.ndarray) -> float:
        log_masses = coefficients @ basis + np.log(widths)
        log_likelihood = delay_counts @ log_masses - age_counts @ np.logaddexp.accumulate(
            log_masses
        )
        return -log_likelihood / conversion_count

    bounds = [(None, 0)] + [(None, None)] * (len(basis) - 1)
    result = minimize(compute_loss, np.zeros(len(basis)), method="L-BFGS-B", bounds=bounds)
    criterion = 2 * conversion_count * result.fun + len(basis) * np.log1p(conversion_count)
    return criterion, result.x @ basis
