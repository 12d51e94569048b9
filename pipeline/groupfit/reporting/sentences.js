// Plain sentences about one term's estimates.
const SENTENCE_DIGITS = 3;
const getOutcome = () => data.outcomes[getDisplayedResponse()];
const formatSubject = () => `${getOutcome()} ${data.scale === "odds_ratio" ? "are" : "is"}`;
const joinClauses = (clauses) => new Intl.ListFormat("en").format(clauses.filter(Boolean));
const isComparison = (term) => !term.is_test && term.condition != null;

/** Return the clause that opens a sentence about `term`. `rows` of `terms` give a category's base levels. */
function formatCondition(term, rows) {
  if (!term.levels.length) return term.condition;
  const bases = new Set(rows.map((row) => terms.base[row]).filter((base) => base != null));
  return `${term.condition} rather than ${bases.size === 1 ? formatKey([...bases][0]) : "the group's base level"}`;
}

/** Return the size of an effect as a phrase, such as "units is 47.6% higher". */
function describeSize(term, coefficient) {
  const effect = formatEffect(term, coefficient, SENTENCE_DIGITS);
  if (!isComparison(term)) return `the ${term.label} is ${effect}`;
  if (term.scale === "odds_ratio") return `${formatSubject()} ${effect} times as high`;
  const [size, direction] = [effect.replace(/^[+−]/, ""), coefficient < 0 ? "lower" : "higher"];
  return term.scale === "elasticity" ? `${formatSubject()} about ${size}% ${direction}, an elasticity of ${effect}`
    : `${formatSubject()} ${size} ${direction}`;
}

/** Return `describeSize` for a row of `terms` or `pooled`, with its interval. */
function describeEstimate(term, table, row) {
  const interval = formatEffectInterval(term, table.ci_low[row], table.ci_high[row], SENTENCE_DIGITS);
  return describeSize(term, table.estimate[row]) + (interval === "–" ? "" : ` (${confidenceLabel} interval: ${interval})`);
}

/** Return a sentence about one row of `terms`. */
function describeRow(row) {
  const term = getRowTerm(row);
  if (term.is_test) return describeTest(row);
  if (terms.estimate[row] == null) return `There is no estimate for ${term.name}.`;
  const estimate = describeEstimate(term, terms, row);
  return isComparison(term) ? `${formatCondition(term, [row])}, ${estimate}.` : `${capitalizeText(estimate)}.`;
}

function describeTest(row) {
  const verdict = terms.q[row] == null ? "can't be made" : classifyDiscovery(row) ? "rejects its hypothesis" : "doesn't reject its hypothesis";
  const values = [["p", terms.p[row]], ["q", data.fit_count > 1 ? terms.q[row] : null]].filter(([, value]) => value != null)
    .map(([name, value]) => `${name} = ${formatNumber(value, 2)}`);
  return `The test “${getRowTerm(row).name}” ${verdict}${values.length ? ` (${values.join(", ")})` : ""}.`;
}

/** Return the qualifications of `describeRow`: the observed rates, and whether the effect may be chance. */
function qualifyRow(row) {
  const term = getRowTerm(row);
  return joinSentences(
    terms.rate?.[row] != null && terms.base_rate[row] != null
      && `Observed${data.has_exposure ? " per unit of exposure" : ""}: ${formatRate(terms.rate[row])} for ${formatKey(term.levels[0])}, `
        + `${formatRate(terms.base_rate[row])} for ${formatKey(terms.base[row])}.`,
    !term.is_test && terms.q[row] != null && !classifyDiscovery(row) && "That could be chance.");
}

/** Return a sentence that counts the discoveries of `term` among `total` groups. */
function describeDiscoveries(term, rows, { tested, positive, negative, rejected }, total) {
  const scope = (count) => count === total ? `all ${formatCount(total, "group")}` : `${formatInteger(count)} of ${formatCount(total, "group")}`;
  if (!tested) return `No group has the estimate and the error to judge ${formatTermTitle(term)}.`;
  if (term.is_test) {
    const count = positive + negative + rejected;
    return `The test “${term.name}” rejects its hypothesis in ${count ? scope(count) : `none of ${formatCount(total, "group")}`}.`;
  }
  const neutral = formatEffect(term, 0);
  const [opening, above, below, either] = isComparison(term)
    ? [`${formatCondition(term, rows)}, ${formatSubject()}`, "higher", "lower", "different"]
    : [`The ${term.label} is`, `above ${neutral}`, `below ${neutral}`, `different from ${neutral}`];
  const clauses = [[positive, above], [negative, below]].filter(([count]) => count)
    .map(([count, direction], index) => `clearly ${direction} in ${index ? formatInteger(count) : scope(count)}`);
  return `${opening} ${joinClauses(clauses) || `not clearly ${either} in any of ${formatCount(total, "group")}`}.`;
}
