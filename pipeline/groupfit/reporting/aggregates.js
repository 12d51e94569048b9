// Aggregates over all fits: histograms, pooled estimates, holdout errors, and changes since the previous run.
const MAX_UNFILTERED_HISTOGRAMS = 3; // with more, only those of the selected term are shown
const pooledRows = pooled.groups.some((size) => size > 1) ? makeRange(0, pooled.term.length) : [];
const distributions = data.distributions;
const isHoldoutHistogram = ({ column }) => column.startsWith("holdout");

function createHistogram({ response, term, column, base_count: baseCount, edges, counts, median, size, outlier_count: outlierCount }) {
  const { label, name: test } = data.term_list[term] ?? data.metrics.find(({ name }) => name === column);
  const title = column === "p" ? `p of the test ${test}` : label;
  const name = hasMultipleResponses ? `${data.responses[response]}: ${title}` : column === "p" ? title : capitalizeText(title);
  const total = data.fit_count / data.responses.length;
  const summary = joinSentences(
    size < total ? `Over the ${formatInteger(size)} of ${formatCount(total, fitNoun)} that have one.`
      : `Over all ${formatCount(total, fitNoun)}.`,
    `Median ${formatNumber(median)} (dashed)${outlierCount ? `; ${formatInteger(outlierCount)} beyond the axis` : ""}.`,
    baseCount > 1 && `They are relative to ${formatInteger(baseCount)} different base levels.`);
  const bins = counts.map((height, index) =>
    ({ low: edges[index], high: edges[index + 1], count: height, range: formatInterval(edges[index], edges[index + 1]) }));
  const container = createElement("div", { className: "chart" });
  renderChart(container, data.specs.distribution, { bins, median: [{ value: median }] }, `${name}. ${summary}`, `${fitNoun}s`);
  const caption = createElement("figcaption", {}, createElement("h3", {}, name), createElement("p", { className: "small" }, summary));
  return createElement("figure", { className: "card" }, caption, container);
}

function showDistributions() {
  const isSelected = ({ response, term }) => response === getDisplayedResponse() && (term == null || term === state.term);
  const available = hasFewFits ? [] : distributions;
  const all = available.filter((entry) => !isHoldoutHistogram(entry));
  const shown = all.length <= MAX_UNFILTERED_HISTOGRAMS ? all : all.filter(isSelected);
  getElement("#across").hidden = !all.length && !pooledRows.length;
  getElement("#across-lead").hidden = shown.length === all.length;
  getElement("#distributions").replaceChildren(...shown.map(createHistogram));
  getElement("#holdout .wide").replaceChildren(...available.filter(isHoldoutHistogram).filter(isSelected).map(createHistogram));
}

function showPooledEstimates() {
  const time = fits.time?.[state.selectedFit] ?? latestTime;
  const rows = pooledRows.filter((row) =>
    (state.response == null || pooled.response[row] === state.response) && (!data.is_rolling || pooled.time[row] === time));
  getElement("#pooled").hidden = !pooledRows.length;
  getElement("#pooled-scope").textContent = data.is_rolling
    ? `For the windows that end with the chosen one, at ${formatTime(time)}${rows.length ? "" : ", this page has none"}.` : "";
  fillTable(getElement("#pooled table"), [
    ["term", (row) => (hasMultipleResponses ? `${data.responses[pooled.response[row]]}: ` : "") + data.term_list[pooled.term[row]].name],
    ...makeEstimateColumns(pooled, rows),
    ["groups", (row) => formatInteger(pooled.groups[row])],
    makeNumberColumn("τ", pooled, "tau"),
    makeNumberColumn("I²", pooled, "i2"),
    makeNumberColumn("heterogeneity p", pooled, "heterogeneity_p"),
    ["relative to", (row) => pooled.relative_to?.[row] ?? "–"],
  ], rows);
}

function initHoldoutSection() {
  if (!data.alarms) return;
  const { scored, tested, alarms, rate, latest } = data.alarms;
  getElement("#holdout").hidden = false;
  getElement("#holdout .lead").textContent = joinSentences(
    `${formatInteger(scored)} of ${formatCount(data.fit_count, fitNoun)} were scored ${data.is_rolling ? "on their newest bucket, by the window before" : "on held-out rows"}.`,
    tested ? `Ranking each mean error among those of earlier buckets raises ${formatCount(alarms, "alarm")} among ${formatInteger(tested)}, at a false discovery rate of ${formatNumber(100 * rate)}% for each end of a window.`
      : "Alarms need the earlier buckets of a back-test, so there can be no alarms.",
    latest?.tested && `Of the windows that end last, ${formatInteger(latest.alarms)} of ${formatInteger(latest.tested)} have one.`);
  getElement("#holdout button").hidden = !alarms;
  getElement("#holdout button").onclick = () => {
    state.statuses = new Set(["alarm"]);
    state.discoveries.clear();
    getElement("#search").value = state.search = "";
    sortByColumn(keyColumns.at(-1).name, -1);
    selectFit(tableState.matching[0] ?? null);
    getElement("#fits-title").scrollIntoView();
  };
}

function initChangesSection() {
  if (!data.changes) return;
  const { finished_at: finished, changed, new: added, gone, rebased, options } = data.changes;
  getElement("#changes").hidden = false;
  getElement("#changes .lead").textContent = joinSentences(
    `Against the run of ${finished.slice(0, 16).replace("T", " ")} UTC: ${formatCount(changed, "estimate")} changed, ${formatInteger(added)} new, ${formatInteger(gone)} gone.`,
    rebased && `${formatInteger(rebased)} can't be compared, since the base level is new.`,
    options.length && `That run differed in ${options.join(", ")}.`);
  getElement("#changes button").hidden = !changed;
  getElement("#changes button").onclick = () => {
    sortByColumn(absoluteChangeColumn.name, -1);
    getElement("#fits-title").scrollIntoView();
  };
}
