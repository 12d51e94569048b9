// The details of the selected fit, and the list of featured fits.

/** Return a map from each featured fit to its reasons, for the selected term and the displayed response. */
function findFeaturedFits() {
  const responseFits = allFits.filter((fit) => fits.response[fit] === getDisplayedResponse());
  const reasons = new Map(data.requested.filter((fit) => (state.response ?? fits.response[fit]) === fits.response[fit]).map((fit) => [fit, ["Requested"]]));
  const featureExtreme = (reason, getValue, sign) => {
    const candidates = responseFits.filter((fit) => getValue(fit) != null);
    if (!candidates.length) return;
    const findExtreme = (direction) => candidates.reduce((a, b) => direction * getValue(b) > direction * getValue(a) ? b : a);
    const [fit, opposite] = [findExtreme(sign), findExtreme(-sign)];
    // Skip a column whose values are all equal up to rounding error.
    if (Math.abs(getValue(fit) - getValue(opposite)) > 1e-9 * Math.abs(getValue(fit))) reasons.set(fit,
      [...reasons.get(fit) ?? [], reason]);
  };
  const [latestAlarm] = listAlarms();
  if (latestAlarm != null) reasons.set(latestAlarm, [...reasons.get(latestAlarm) ?? [], "Latest alarm"]);
  const [getEstimate, getShrunk] = [makeTermGetter("estimate"), makeTermGetter("shrunk")];
  const median = distributions.find(({ response, term, column }) =>
    response === getDisplayedResponse() && term === state.term && column === "estimate")?.median;
  const meanSize = responseFits.reduce((sum, fit) => sum + fits.n[fit], 0) / responseFits.length;
  featureExtreme("Typical", (fit) => getEstimate(fit) == null || fits.n[fit] < meanSize ? null :
    Math.abs(convertToEffect(getSelectedTerm(), getEstimate(fit)) - median), -1);
  const isShrunk = responseFits.some((fit) => getShrunk(fit) != null);
  featureExtreme(isShrunk ? "Highest shrunk estimate" : "Highest estimate", isShrunk ? getShrunk : getEstimate, 1);
  featureExtreme(isShrunk ? "Lowest shrunk estimate" : "Lowest estimate", isShrunk ? getShrunk : getEstimate, -1);
  if (getSelectedTerm().is_test) featureExtreme("Lowest p", makeTermGetter("p"), -1);
  const metricSigns = [["r2", -1], ["sigma", 1], ["dispersion", 1], ["first_stage_f", -1], ["holdout_p", -1], ["n", 1]];
  for (const [name, sign] of metricSigns) {
    const metric = data.metrics.find((entry) => entry.name === name);
    if (metric) featureExtreme(`${sign > 0 ? "Largest" : "Lowest"} ${metric.label}`, makeFitGetter(name), sign);
  }
  return reasons;
}

function showFeaturedFits() {
  const chips = [...findFeaturedFits()].map(([fit, reasons]) => Object.assign(createChip(() => {
    selectFit(fit);
    enqueueRender(() => getElement("#fit-figure").scrollIntoView({ block: "nearest" }));
  }, reasons.join(" · "), formatFullName(fit)), { fit }));
  const scope = `For ${formatTermTitle(getSelectedTerm())}${hasMultipleResponses ? ` and ${data.responses[getDisplayedResponse()]}` : ""}${allFits.length < data.fit_count ? ", in this page" : ""}:`;
  getElement("#featured").replaceChildren(...chips.length ? [scope, ...chips] : []);
}

/** Return the reason that some estimates of `fit` lack standard errors, or "" if none does. */
function explainMissingStandardErrors(fit, rows) {
  if (!rows.some((row) => terms.estimate[row] != null && terms.se[row] == null)) return "";
  const cause = fits.df_resid[fit] === 0 ? "it has no rows to spare"
    : makeFitGetter("n_clusters")(fit) === 1 ? "it has only one cluster"
    : makeFitGetter("n_times")(fit) === 1 ? "all its rows are of one time" : captions.missing_se_reason;
  return `It lacks errors because ${cause}.`;
}

function showFit() {
  const fit = state.selectedFit;
  getElement("#detail").hidden = fit == null;
  getElement("#no-fit").hidden = fit != null;
  for (const featured of getElement("#featured").children) featured.ariaPressed = String(featured.fit === fit);
  if (fit == null) return;
  const [rows, testRows] = [false, true].map((isTest) => findFitRows(terms, fit).filter((row) => getRowTerm(row).is_test === isTest));
  const status = data.statuses.find(({ name }) => name === fits.status[fit]);
  const missingSeNote = explainMissingStandardErrors(fit, rows);
  getElement("#selected-fit").textContent = formatFullName(fit);
  getElement("#fit-summary").textContent = joinSentences(isAlarm(fit) && describeAlarm(fit),
    ...termRows[fit] < 0 ? [] : [describeRow(termRows[fit]), qualifyRow(termRows[fit])]);
  getElement("#fit-facts").replaceChildren(...data.metrics.filter(({ name }) => fits[name][fit] != null).map((metric) =>
    createElement("div", {}, createElement("dt", {}, metric.label), createElement("dd", {}, formatMetric(metric, fit)))));
  getElement("#fit-status").replaceChildren(createStatusDot(status.name), joinSentences(
    `${status.name}: ${missingSeNote && status.name === "ok" ? "Fitted." : status.description}`,
      // earlier releases gave such fits the status ok
    fits.dropped_terms?.[fit] && `Dropped: ${fits.dropped_terms[fit]}.`,
    missingSeNote,
    isAlarm(fit) && `Alarm: the scored rows don't follow the window before (q = ${formatNumber(fits.holdout_q[fit])}).`));
  fillTable(getElement("#terms"), [
    ["term", (row) => getRowTerm(row).name + (terms.carries_dropped?.[row] ? " (takes in a dropped term)" : "")],
    ...makeEstimateColumns(terms, rows),
    ...[["base rate", "base_rate"], ["rate", "rate"]].map(([heading, name]) => [heading, (row) => formatRate(terms[name]?.[row])]),
    ...["p", "q"].map((name) => makeNumberColumn(name, terms, name)),
    ["shrunk", formatShrunk],
    ...[["its std. error", "shrunk_se"], ["before", "previous_estimate"]].map(([heading, name]) => makeNumberColumn(heading, terms, name)),
    ["change", (row) => terms.change ? formatChange(row) : "–"],
    ["relative to", (row) => terms.relative_to?.[row] ?? "–"],
  ], rows);
  fillTable(getElement("#tests"), [
    ["test", (row) => formatTermTitle(getRowTerm(row)) + (terms.p[row] == null ? " (this fit can't make it)" : "")],
    ...makeEstimateColumns(terms, testRows),
    ...[["F", "f"], ["equations", "df"], ["p", "p"], ["q", "q"]].map(([heading, name]) => makeNumberColumn(heading, terms, name)),
  ], testRows);
  const regressors = new Set(rows.filter((row) => terms.estimate[row] != null).map((row) => getRowTerm(row).regressor).filter(Boolean));
  getElement("#levels").replaceChildren(...[...regressors].map(createLevelsFigure));
  showFitChart(fit);
}

/** Render the fit's line or curve with its sampled rows, and the caption. */
function showFitChart(fit) {
  const line = getRecord(lines, fit);
  const fitPoints = findFitRows(points, fit).map((row) => getRecord(points, row));
  const [hasLine, heldOutCount] = [line.eta_low != null, fitPoints.filter((point) => point.held_out).length];
  const yTitle = data.axes.y[fits.response[fit]];
  if (hasLine || fitPoints.length) {
    renderChart(getElement("#fit-chart"), data.specs.fit, { line: [line], points: fitPoints },
      `${formatFullName(fit)}: ${yTitle} against ${data.axes.x}`, yTitle);
  } else renderPlaceholder(getElement("#fit-chart"), "There is no chart of this fit's rows.");
  const fittedCount = fitPoints.length - heldOutCount;
  getElement("#fit-note").textContent = joinSentences(
    hasLine && (line.margin_middle == null ? `${captions.line}. ${captions.no_band}`
      : `${captions.line}, with the ${confidenceLabel} band ${captions.band}.`),
    !fitPoints.length ? "This page has no points for it."
      : captions.counts ? `${formatCount(fittedCount, "row")} drawn, each of which counts "${captions.counts}" times.`
      : `${formatInteger(fittedCount)} of ${formatCount(fits.n[fit], "row")} drawn.`,
    heldOutCount && `The ${formatCount(heldOutCount, "purple diamond")} ${heldOutCount > 1 ? "are" : "is"} held out of the fit.`,
    fitPoints.length && captions.rows,
    hasLine && fitPoints.length && !data.axes.is_binary && "Orange strokes join the rows to the fit.",
    fitPoints.some((point) => point.is_influential) && `The ring marks the ${captions.ring}.`);
}

function showLegend() {
  const hasValues = (name) => terms[name]?.some((value) => value != null);
  getElement("#legend").textContent = joinSentences(
    ...data.metrics.map(({ description }) => description),
    hasValues("q") && "q is p adjusted for testing many groups.",
    hasValues("shrunk") && "Shrunk is the estimate drawn towards the pooled one, the more so the noisier it is.",
    hasValues("shrunk") && "An exempt estimate lies so far from the others that it is not shrunk.",
    hasValues("rate") && "A rate is the observed mean at a level, without adjustment for the other terms.",
    data.term_list.some(isExponentiated) && "The coefficient is the logarithm of a ratio. Standard errors, τ, changes and tests are on its scale.",
    terms.change && "Change is since the run before.",
    terms.f && "A test's difference is its left side less its right side.");
}
