// The opening section: a card for each main term and test, with its result in words and a plot of intervals.
const MAX_FEW_FITS = 20; // up to this many fits get a plot of intervals, and no histograms
const MAX_TERM_CARDS = 4; // with more terms, only the selected one has a card
const EXTREME_COUNT = 5; // at each end, in the plot of many fits
const latestTime = fits.time?.reduce((a, b) => Math.max(a, b), -Infinity);
const hasFewFits = data.fit_count / data.responses.length <= MAX_FEW_FITS;

/** Return the displayed response's fits. Of a rolling result, return the windows that end last. */
const listCurrentFits = () => allFits.filter((fit) => fits.response[fit] === getDisplayedResponse() && fits.time?.[fit] === latestTime);

/** Return the position of a coefficient in percent of a track that spans 0 and the intervals of `rows`. */
function makePositionScale(rows) {
  const values = [0, ...rows.flatMap((row) => [terms.estimate[row], terms.ci_low[row], terms.ci_high[row]]).filter((value) => value != null)];
  const [low, high] = [Math.min(...values), Math.max(...values)];
  return (value) => `${high > low ? 100 * (value - low) / (high - low) : 50}%`;
}

/** Return a plot of one term's `sections` of rows, with one button per fit. Ratios are on a logarithmic axis. */
function createIntervalPlot(term, sections) {
  const getPosition = makePositionScale(sections.flat());
  const hasMixedBases = new Set(sections.flat().map((row) => terms.relative_to?.[row])).size > 1;
  const createMark = (className, from, to = from, ...children) => {
    const mark = createElement("span", { className }, ...children);
    Object.assign(mark.style, { left: getPosition(from), right: `calc(100% - ${getPosition(to)})` });
    return mark;
  };
  const createRow = (row) => {
    const [fit, estimate, low, high] = ["fit", "estimate", "ci_low", "ci_high"].map((name) => terms[name][row]);
    const track = createElement("span", { className: "track" }, createMark("neutral", 0),
      low != null && high != null ? createMark("interval", low, high) : "", createMark("point", estimate));
    const details = [
      terms.base_rate?.[row] != null && `${formatRate(terms.base_rate[row])} → ${formatRate(terms.rate[row])}`,
      hasMixedBases && `relative to ${terms.relative_to[row]}`,
      fits.status[fit] !== "ok" && fits.status[fit],
    ];
    const button = createButton(() => openFit(fit),
      createElement("span", { className: "name" }, formatGroupName(fit), createElement("small", {}, joinSentences(...details))), track,
      createElement("span", { className: "value" }, createElement("b", {}, formatEffect(term, estimate, SENTENCE_DIGITS)),
        createElement("small", {}, formatEffectInterval(term, low, high, SENTENCE_DIGITS))));
    button.className = classifyDiscovery(row) ?? "unclear";
    button.title = formatDiscovery(row);
    return button;
  };
  const axis = createElement("div", { className: "axis" }, createElement("span"),
    createElement("span", { className: "track" }, createMark("tick", 0, 0, formatEffect(term, 0))),
    createElement("span", { className: "value" }, getEffectHeading(term)));
  const [highest, lowest] = sections.map((rows) => rows.map(createRow));
  const gap = createElement("div", { className: "axis" }, "⋮");
  return createElement("div", { className: "intervals" }, axis, ...highest, ...lowest ? [gap, ...lowest] : []);
}

/** Return the rows to plot, highest first. Of many, return the extremes by shrunk estimate, which discounts noise. */
function selectPlottedRows(rows) {
  const getRank = (row) => terms.shrunk[row] ?? terms.estimate[row];
  const ranked = rows.filter((row) => terms.estimate[row] != null).sort((a, b) => getRank(b) - getRank(a));
  const sections = ranked.length <= MAX_FEW_FITS ? [ranked] : [ranked.slice(0, EXTREME_COUNT), ranked.slice(-EXTREME_COUNT)];
  return sections.map((section) => section.sort((a, b) => terms.estimate[b] - terms.estimate[a]));
}

/** Return the sentence about the mean of a term over the groups, or "" unless all share one base level. */
function describePooled(termIndex) {
  const rows = pooledRows.filter((row) =>
    pooled.term[row] === termIndex && pooled.response[row] === getDisplayedResponse() && pooled.time?.[row] === latestTime);
  return rows.length === 1 ? `On average over the groups, ${describeEstimate(data.term_list[termIndex], pooled, rows[0])}.` : "";
}

/** Return the buttons that list a term's discoveries of each kind in the table. */
function createDiscoveryButtons(termIndex, counts) {
  const words = { positive: "higher", negative: "lower", rejected: "rejected" };
  return DISCOVERY_KINDS.filter((kind) => counts[kind]).map((kind) => createButton(() => listDiscoveries(termIndex, kind),
    data.is_rolling ? `List the ${words[kind]} ones, in all windows` : `List the ${formatInteger(counts[kind])} ${words[kind]}`));
}

function createTermCard(termIndex, currentFits) {
  const term = data.term_list[termIndex];
  const rows = currentFits.flatMap((fit) => findFitRows(terms, fit).filter((row) => terms.term[row] === termIndex));
  const total = data.latest_fit_counts[getDisplayedResponse()] ?? 0;
  const counts = sumDiscoveries((entry) => entry.term === termIndex && entry.response === getDisplayedResponse() && entry.is_latest);
  const unclearCount = counts.tested - counts.positive - counts.negative - counts.rejected;
  const isSingle = total === 1 && rows.length === 1;
  const sections = selectPlottedRows(rows);
  const plottedRows = sections.flat();
  const explanation = joinSentences(
    isBacktest && "This is from the windows that end last.",
    term.is_test && `The hypothesis is ${term.condition}.`,
    term.is_test && plottedRows.length && "The difference is its left side less its right side.",
    isSingle ? qualifyRow(rows[0]) : describePooled(termIndex),
    !isSingle && !term.is_test && unclearCount && `In ${formatCount(unclearCount, "group")} the data can't tell the direction.`,
    !isSingle && counts.tested && total > counts.tested && `${formatCount(total - counts.tested, "group")} can't be judged, since an estimate or its error is missing.`,
    term.is_entangled && "Other terms of the model use the same column, so this is only part of its effect.");
  const caption = `${sections.length > 1 ? `The ${EXTREME_COUNT} highest and the ${EXTREME_COUNT} lowest groups` : "Estimates"}, with ${confidenceLabel} intervals.`;
  return createElement("article", { className: "card finding" },
    createElement("h3", {}, isSingle ? describeRow(rows[0]) : describeDiscoveries(term, rows, counts, total)),
    createElement("p", {}, explanation),
    ...plottedRows.length ? [createIntervalPlot(term, sections), createElement("p", { className: "small" },
      joinSentences(caption, plottedRows.some((row) => !classifyDiscovery(row)) && "Hollow points are unclear.",
        plottedRows.some((row) => terms.base_rate?.[row] != null) && "Under each name is the observed rate, at the base level → at this one."))] : [],
    createElement("div", { className: "controls screen" }, ...isSingle ? [] : createDiscoveryButtons(termIndex, counts)));
}

/** Return the indices of the terms and tests that get a card. An event study's periods share one of their own. */
function listFindingTerms() {
  const indices = [...data.term_list.keys()];
  const selectTerms = (isIncluded) => indices.filter((index) => isIncluded(data.term_list[index]));
  const slopes = selectTerms((term) => !term.is_test && !term.is_intercept && !term.is_event);
  const tests = selectTerms((term) => term.is_test).slice(0, MAX_TERM_CARDS);
  const isDefaultCovered = state.term === data.main_term && getSelectedTerm().is_event;
  const main = slopes.length <= MAX_TERM_CARDS && !isBacktest ? slopes : [];
  const listed = eventRegressors.length ? [...tests, ...main] : [...main, ...tests];
  return listed.includes(state.term) || isDefaultCovered ? listed : [state.term, ...listed];
}

function showFindings() {
  const [currentFits, termIndices] = [listCurrentFits(), listFindingTerms()];
  const problemCount = data.is_rolling ? currentFits.filter((fit) => fits.status[fit] !== "ok").length
    : data.statuses.filter(({ name }) => name !== "ok").reduce((sum, { count }) => sum + count, 0);
  getElement("#findings-scope").textContent = joinSentences(
    hasMultipleResponses && `Estimates are for ${data.responses[getDisplayedResponse()]}. Choose another response above.`,
    data.is_rolling && !isBacktest && `These results are of the windows that end last, at ${formatTime(latestTime)}.`,
    problemCount && `${formatCount(problemCount, data.is_rolling ? "latest window" : "fit")} ${problemCount > 1 ? "have" : "has"} a problem, which “Find a fit” explains.`);
  getElement("#finding-cards").replaceChildren(
    ...isBacktest ? [createAlarmsCard()] : [],
    ...eventRegressors.map((regressor) => createEventStudyCard(regressor, currentFits)),
    ...termIndices.map((index) => createTermCard(index, currentFits)));
  getElement("#findings-note").textContent = joinSentences(
    "A result is called clear when chance is an unlikely explanation: "
      + `at most about ${formatNumber(100 * FALSE_DISCOVERY_RATE)}% of such results are expected to be false. An unclear one doesn't show that there is no effect.`,
    data.term_list.some((term, index) => !term.is_intercept && !term.is_event && !termIndices.includes(index)) && "Choose a term above to see its result.");
}
