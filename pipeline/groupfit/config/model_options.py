"""The options that define a model, as the user gave them."""

from dataclasses import dataclass
from typing import Annotated, Literal, get_args

from groupfit.config.covariance_types import COVARIANCE_TYPES
from groupfit.config.declaration import Option, OptionRecord, StringList
from groupfit.families.definitions import FAMILIES, FAMILIES_BY_LINK
from groupfit.formula.shifts import has_shift_call

type TimeUnit = Literal["second", "minute", "hour", "day", "week", "year"]
type Period = str | int | None
TIME_UNITS = get_args(TimeUnit.__value__)
LINKS = tuple(dict.fromkeys(link for _, link in FAMILIES_BY_LINK))


@dataclass(frozen=True, kw_only=True)
class ModelOptions(OptionRecord):
    """The terms, family, standard errors and windows of a fit. `Model.from_options` resolves them."""

    x: Annotated[
        StringList, Option(list, "TERM", "A predictor: a column, a SQL expression or a category, C(month). Repeats.")
    ] = ()
    y: Annotated[StringList, Option(list, "TERM", "A response: a column or expression. Repeats.")] = ()
    formula: Annotated[str | None, Option(str, "TEXT", 'Replaces --y, --x and --absorb: "y ~ x + C(m) | store".')] = (
        None
    )
    absorb: Annotated[StringList, Option(list, "TERM", "A fixed effect within each group. Repeats, up to 4.")] = ()
    by: Annotated[StringList, Option(list, "TERM", "A group key: a column or expression. Repeats.")] = ()
    by_file: Annotated[bool, Option(bool, "", "Fit each file separately, under the key `file`.")] = False
    where: Annotated[str | None, Option(str, "SQL", "Use only the rows that meet this condition.")] = None
    family: Annotated[str, Option(tuple(FAMILIES), "NAME", "The distribution of y.")] = "gaussian"
    link: Annotated[str | None, Option(LINKS, "NAME", "The link function: probit, for binomial.")] = None
    loss: Annotated[str, Option(("squared", "huber"), "NAME", "The loss: huber downweights outliers.")] = "squared"
    offset: Annotated[str | None, Option(str, "TERM", "Added to the linear predictor: ln(days).")] = None
    weights: Annotated[str | None, Option(str, "TERM", "Precision weights, as in R's lm.")] = None
    counts: Annotated[str | None, Option(str, "TERM", "Frequency weights: the observations in each row.")] = None
    endogenous: Annotated[StringList, Option(list, "TERM", "A predictor that is instrumented. Repeats.")] = ()
    instrument: Annotated[StringList, Option(list, "TERM", "An instrument for --endogenous. Repeats.")] = ()
    no_intercept: Annotated[bool, Option(bool, "", "Fit through the origin.")] = False
    se: Annotated[
        str | None,
        Option(tuple(COVARIANCE_TYPES), "KIND", "The standard errors: classical, or hc1 for poisson and shares."),
    ] = None
    cluster_by: Annotated[StringList, Option(list, "TERM", "A variable to cluster by. Repeats, up to 2.")] = ()
    lags: Annotated[int | None, Option(int, "N", "The number of lags of Newey–West standard errors.")] = None
    confidence: Annotated[float, Option(float, "LEVEL", "The confidence level of the intervals.")] = 0.95
    min_n: Annotated[int | None, Option(int, "N", "Don't fit groups with fewer usable rows.")] = None
    test: Annotated[StringList, Option(list, "TEXT", 'A Wald test: "total: promo + last_promo = 0". Repeats.')] = ()
    covariance: Annotated[bool, Option(bool, "", "Publish the covariance of every pair of terms.")] = False
    holdout: Annotated[str | None, Option(str, "SQL", "Score, but don't fit, the rows that meet this.")] = None
    time_unit: Annotated[TimeUnit, Option(TIME_UNITS, "UNIT", "The unit of a date used as x.")] = "day"
    time: Annotated[str | None, Option(str, "TERM", "The time of lags, of a rolling fit or of Newey–West errors.")] = (
        None
    )
    series_by: Annotated[StringList, Option(list, "TERM", "With --by, identifies a series for lags. Repeats.")] = ()
    window: Annotated[Period, Option(str, "PERIOD", "The length of a rolling window: 60mo, 252obs, all.")] = None
    half_life: Annotated[Period, Option(str, "PERIOD", "The half-life of exponential decay weights: 30d.")] = None
    every: Annotated[Period, Option(str, "PERIOD", "The step between window ends: 1mo, 1d, 5.")] = None
    backtest: Annotated[bool, Option(bool, "", "Score each window's last bucket with the previous window.")] = False

    @property
    def has_shifts(self) -> bool:
        """Whether there is a time and a term with a lag, a lead or a difference, so that rows depend on each other."""
        terms = [*self.x, *self.y, *self.absorb, *self.cluster_by, *self.endogenous, *self.instrument, *self.by]
        optional_terms = [self.formula, self.where, self.holdout, self.offset, self.weights, self.counts]
        return bool(self.time) and any(map(has_shift_call, [*terms, *filter(None, optional_terms)]))
