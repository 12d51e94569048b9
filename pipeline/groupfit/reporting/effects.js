// Coefficients on their term's scale (see effect_scales.py), and their classification as discoveries.
const FALSE_DISCOVERY_RATE = 1 - data.confidence;
const DISCOVERY_KINDS = ["positive", "negative", "rejected"];
const DISCOVERY_LABELS = { positive: "▲ higher", negative: "▼ lower", rejected: "rejected" };
const SCALE_HEADINGS = { percent: "effect", odds_ratio: "odds ratio", elasticity: "elasticity" };
const getRowTerm = (row) => data.term_list[terms.term[row]];
const isExponentiated = ({ scale }) => scale === "percent" || scale === "odds_ratio";
const getEffectHeading = (term) => term.is_test ? "difference" : SCALE_HEADINGS[term.scale] ?? "estimate";

/** Convert a coefficient to the scale of `term`. Return null if it is missing or overflows. */
function convertToEffect({ scale }, coefficient) {
  if (coefficient == null) return null;
  const effect = scale === "percent" ? 100 * Math.expm1(coefficient) : scale === "odds_ratio" ? Math.exp(coefficient) : coefficient;
  return Number.isFinite(effect) ? effect : null;
}

function formatEffect(term, coefficient, digits = isExponentiated(term) ? 3 : 4) {
  const effect = convertToEffect(term, coefficient);
  if (effect == null) return coefficient == null ? "–" : "∞";
  // An odds ratio near 1 needs more digits to differ from it.
  const extraDigits = term.scale === "odds_ratio" ? Math.min(8, Math.max(0, Math.ceil(-Math.log10(Math.abs(effect - 1))) - 1)) : 0;
  const text = formatNumber(effect, digits + extraDigits);
  return term.scale === "percent" ? `${effect > 0 ? "+" : ""}${text}%` : text;
}

const formatEffectInterval = (term, low, high, minDigits = isExponentiated(term) ? 3 : 4) =>
  formatInterval(low, high, (value, digits) => formatEffect(term, value, digits), minDigits);

/** Format an observed mean of y. A proportion is in percent. */
const formatRate = (rate) => rate == null ? "–" : data.axes.is_binary ? `${formatNumber(100 * rate, 3)}%` : formatNumber(rate, 3);

/** Return the kind of discovery in a row of `terms`, or null if it is none. */
function classifyDiscovery(row) {
  if (terms.q[row] == null || terms.q[row] >= FALSE_DISCOVERY_RATE) return null;
  return terms.estimate[row] == null ? "rejected" : terms.estimate[row] > 0 ? "positive" : "negative";
}

const formatDiscovery = (row) => DISCOVERY_LABELS[classifyDiscovery(row)] ?? (terms.q[row] == null ? "–" : "unclear");

/** Sum the counts of discoveries, which cover every fit of the result, over the entries that pass `isIncluded`. */
function sumDiscoveries(isIncluded) {
  const entries = data.discoveries.filter(isIncluded);
  return Object.fromEntries(["tested", ...DISCOVERY_KINDS].map((name) => [name, entries.reduce((sum, entry) => sum + entry[name], 0)]));
}

const getPoolId = (response, term, time, base) => JSON.stringify([response, term, time, base]);
const pooledRowsById = new Map(pooled.term.map((term, row) =>
  [getPoolId(pooled.response[row], term, pooled.time?.[row], pooled.relative_to?.[row]), row]));

/** Return whether a row of `terms` is an outlier among the groups, which `adjusted` leaves unshrunk. */
function isShrinkageExempt(row) {
  const [fit, estimate] = [terms.fit[row], terms.estimate[row]];
  if (estimate == null || terms.shrunk[row] !== estimate || !terms.se[row]) return false;
  const pooledRow = pooledRowsById.get(getPoolId(fits.response[fit], terms.term[row], fits.time?.[fit], terms.relative_to?.[row]));
  return pooled.groups[pooledRow] > 1 && pooled.estimate[pooledRow] !== estimate;
}

const formatShrunk = (row) =>
  terms.shrunk[row] == null ? "–" : formatEffect(getRowTerm(row), terms.shrunk[row]) + (isShrinkageExempt(row) ? " (exempt)" : "");

/** Return the [heading, formatRow] pairs for the estimates of `table`, whose `rows` may have different scales. */
function makeEstimateColumns(table, rows) {
  const getTerm = (row) => data.term_list[table.term[row]];
  const headings = new Set(rows.map((row) => getEffectHeading(getTerm(row))));
  const getPrefix = (term) => headings.size > 1 && ["odds_ratio", "elasticity"].includes(term.scale) ? `${getEffectHeading(term)} ` : "";
  const formatCell = (row) => table.estimate[row] == null ? "–" : getPrefix(getTerm(row)) + formatEffect(getTerm(row), table.estimate[row]);
  return [
    [headings.size === 1 ? [...headings][0] : "estimate", formatCell],
    [`${confidenceLabel} interval`, (row) => formatEffectInterval(getTerm(row), table.ci_low[row], table.ci_high[row])],
    ...rows.some((row) => isExponentiated(getTerm(row))) ? [makeNumberColumn("coefficient", table, "estimate")] : [],
    makeNumberColumn("std. error", table, "se"),
  ];
}
