// Charts of a category's effects by level, and the card of an event study.
const MAX_VERTICAL_LEVELS = 30;
const MAX_EVENT_PANELS = 12;
const eventRegressors = [...new Set(data.term_list.filter((term) => term.is_event).map((term) => term.regressor))];
const listRegressorRows = (fit, regressor) => findFitRows(terms, fit).filter((row) => getRowTerm(row).regressor === regressor);

/** Return the chart rows for `rows` of `terms` or `pooled`. The base level of `baseRows` (of `terms`) is inserted in order. */
function buildLevelRows(table, rows, baseRows = rows) {
  const term = data.term_list[table.term[rows[0]]];
  const neutral = convertToEffect(term, 0);
  const levels = rows.map((row) => {
    const [estimate, low, high] = ["estimate", "ci_low", "ci_high"].map((name) => table[name][row]);
    return {
      level: data.term_list[table.term[row]].levels.map(formatKey).join(" · "), neutral,
      estimate: convertToEffect(term, estimate), low: convertToEffect(term, low), high: convertToEffect(term, high),
      text: `${formatEffect(term, estimate)} (${formatEffectInterval(term, low, high)})`,
    };
  });
  const base = terms.base[baseRows[0]];
  if (base != null) {
    const firstTermAfterBase = terms.term[baseRows.find((row) => terms.after_base[row])] ?? Infinity;
    levels.splice(rows.filter((row) => table.term[row] < firstTermAfterBase).length, 0,
      { level: formatKey(base), neutral, estimate: neutral, is_base: true, text: `${formatEffect(term, 0)} (the base)` });
  }
  return levels;
}

/** Return a container with the chart of `levels`. A `domain` fixes the range of the value axis. */
function createLevelsChart(term, levels, name, domain) {
  const isHorizontal = term.is_event || levels.length > MAX_VERTICAL_LEVELS || levels.every((entry) => /^-?[\d.]+$/.test(entry.level));
  const spec = structuredClone(isHorizontal ? data.specs.levels_horizontal : { ...data.specs.levels_vertical, height: 50 + 22 * levels.length });
  for (const { encoding } of spec.layer) {
    const { axis, scale } = isHorizontal ? encoding.y : encoding.x;
    axis.title = term.scale === "percent" ? "effect in %" : getEffectHeading(term);
    if (domain) scale.domain = domain;
  }
  const container = createElement("div", { className: "chart" });
  renderChart(container, spec, { levels }, name);
  return container;
}

/** Return a chart of one regressor's effects in the selected fit, with its caption. */
function createLevelsFigure(regressor) {
  const rows = listRegressorRows(state.selectedFit, regressor);
  const [term, relativeTo] = [getRowTerm(rows[0]), terms.relative_to[rows[0]]];
  const caption = joinSentences(
    `${regressor}: each level's ${getEffectHeading(term)} with its ${confidenceLabel} interval${relativeTo ? `, relative to ${relativeTo}` : ""}.`,
    terms.base[rows[0]] != null && "The hollow point is the base.",
    rows.some((row) => terms.carries_dropped?.[row]) && "Some take in a dropped term, as the table marks.");
  const chart = createLevelsChart(term, buildLevelRows(terms, rows), `${formatFullName(state.selectedFit)}. ${caption}`);
  return createElement("figure", {}, chart, createElement("figcaption", { className: "small" }, caption));
}

/** Return a sentence that counts the discoveries among `rows` of `terms`, which are on one side of the base period. */
function describePeriods(opening, rows) {
  const testedRows = rows.filter((row) => terms.q[row] != null);
  if (!testedRows.length) return "";
  const clauses = ["positive", "negative"].map((kind) => {
    const count = testedRows.filter((row) => classifyDiscovery(row) === kind).length;
    return count && `clearly ${kind} in ${formatInteger(count)}`;
  });
  const estimates = testedRows.map((row) => terms.estimate[row]).sort((a, b) => a - b);
  const range = new Set([estimates[0], estimates.at(-1)].map((value) => formatEffect(getRowTerm(rows[0]), value, SENTENCE_DIGITS)));
  return `${opening}, the effect on ${getOutcome()} is ${joinClauses(clauses) || "clear in none"} `
    + `of ${formatCount(testedRows.length, "estimate")} (${[...range].join(" to ")}).`;
}

/** Return the panel of the mean over the groups, as a list that is empty unless all groups share one base. */
function listPooledPanels(regressor, baseRows) {
  const rows = pooledRows.filter((row) => pooled.response[row] === getDisplayedResponse() && data.term_list[pooled.term[row]].regressor === regressor);
  if (new Set(rows.map((row) => pooled.relative_to[row])).size !== 1) return [];
  return [{ title: "Average over the groups", levels: buildLevelRows(pooled, rows, baseRows), note: "" }];
}

/** Return the card of an event study: one chart per group, or the average and some groups, all on one scale. */
function createEventStudyCard(regressor, currentFits) {
  const rowsByFit = currentFits.map((fit) => listRegressorRows(fit, regressor)).filter((rows) => rows.some((row) => terms.estimate[row] != null));
  if (!rowsByFit.length) return createElement("article", { className: "card finding" }, createElement("h3", {}, `No group has an estimate for ${regressor}.`));
  const isRequested = ([row]) => data.requested.includes(terms.fit[row]);
  const isTruncated = rowsByFit.length > MAX_EVENT_PANELS;
  const shown = isTruncated ? [...new Set([...rowsByFit.filter(isRequested), ...rowsByFit])].slice(0, MAX_EVENT_PANELS / 2 - 1) : rowsByFit;
  const panels = [...isTruncated ? listPooledPanels(regressor, rowsByFit[0]) : [], ...shown.map((rows) => {
    const fit = terms.fit[rows[0]];
    const testRows = findFitRows(terms, fit).filter((row) => getRowTerm(row).is_test);
    return { title: formatGroupName(fit), levels: buildLevelRows(terms, rows), note: joinSentences(...testRows.map(describeTest)) };
  })];
  const values = panels.flatMap(({ levels }) => levels.flatMap(({ estimate, low, high }) => [estimate, low, high])).filter((value) => value != null);
  const [allRows, domain] = [rowsByFit.flat(), [Math.min(...values), Math.max(...values)]];
  const bases = new Set(allRows.map((row) => terms.relative_to[row]));
  const base = bases.size === 1 ? [...bases][0].replace("=", " ") : "the base period";
  const createPanel = ({ title, levels, note }) => createElement("figure", {}, createElement("h4", {}, title),
    createLevelsChart(getRowTerm(allRows[0]), levels, `${title}: ${regressor} by period`, domain), createElement("figcaption", { className: "small" }, note));
  return createElement("article", { className: "card finding full-width", id: "event-study" },
    createElement("h3", {}, describePeriods(`After ${base}`, allRows.filter((row) => terms.after_base[row])) || `The effect on ${getOutcome()} in each period.`),
    createElement("p", {}, joinSentences(
      describePeriods("Before that", allRows.filter((row) => !terms.after_base[row])),
      allFits.length < data.fit_count && "These counts cover the fits in this page.",
      `Each point compares a period with ${base}, the hollow point, and has its ${confidenceLabel} interval.`,
      panels.length > 1 && "All charts have the same scale.",
      isTruncated && `They show ${shown.length} of ${formatCount(rowsByFit.length, "group")}; the table below has the others.`)),
    createElement("div", { className: "panels" }, ...panels.map(createPanel)));
}
