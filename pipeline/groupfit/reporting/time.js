// The time series chart of a rolling result, for the groups that the user adds.
const COLORS = ["#1d4ed8", "#c2410c", "#15803d", "#9333ea", "#0e7490", "#be185d", "#a16207", "#64748b", "#dc2626", "#4d7c0f"];
const INITIAL_SERIES_COUNT = 6;
const MAX_SUGGESTIONS = 20;
const MAX_DOTS = 1500;
const MAX_STEP_RATIO = 1.5; // times the median step: above the variation of month lengths, below one missing window
const groups = new Map(); // by group id: the name, the keys, and each response's fits in time order
const plottedGroups = new Map(); // group → color
let searchGroups;

function formatTime(time) {
  if (!data.time_is_date) return String(time);
  const date = new Date(time);
  return Number.isNaN(+date) ? "–" : date.toISOString().replace("T", " ").replace(/( 00:00:00)?\.000Z$|Z$/, "");
}

function addGroupToChart(group) {
  const usedColors = new Set(plottedGroups.values());
  if (!plottedGroups.has(group)) plottedGroups.set(group,
    COLORS.find((color) => !usedColors.has(color)) ?? COLORS[plottedGroups.size % COLORS.length]);
}

/** Return the windows that have an estimate, each with the id of its gap-free line `segment`. */
function assignSegments(windows, id) {
  const steps = windows.slice(1).map((row, index) => row.time - windows[index].time).filter((step) => step > 0).sort((a, b) => a - b);
  const medianStep = steps[(steps.length - 1) >> 1];
  let segment = 0;
  windows.forEach((row, index) => {
    const previous = windows[index - 1];
    const hasGap = previous
      && (previous.estimate == null || previous.base !== row.base || row.time - previous.time > MAX_STEP_RATIO * medianStep);
    if (hasGap || row.isContiguous === false) segment++;
    row.segment = `${id}.${segment}`;
  });
  const validRows = windows.filter((row) => row.estimate != null && row.time != null);
  validRows.forEach((row, index) =>
    { row.isIsolated = row.segment !== validRows[index - 1]?.segment && row.segment !== validRows[index + 1]?.segment; });
  return validRows;
}

/** Return a group's windows as chart rows. `getValues` returns a fit's estimate, and any interval and base. */
function buildWindowRows(group, response, color, getValues) {
  return (group.series[response] ?? []).map((fit, index, series) => ({
    group: group.name, color, time: fits.time[fit], window: formatWindowName(fit), isAlarm: isAlarm(fit), ...getValues(fit),
    isContiguous: fits.is_series_complete[fit] || fits.position[fit] === fits.position[series[index - 1]] + 1,
  }));
}

/** Return the chart values for a row of `terms` or `pooled`, on the scale of the selected term. */
function getEffectValues(table, row) {
  const [estimate, low, high] = ["estimate", "ci_low", "ci_high"].map((name) => convertToEffect(getSelectedTerm(), table[name][row]));
  return { estimate, low, high, base: table.relative_to?.[row] };
}

/** Return the pooled estimates as lines, one per base level. */
function buildPooledLines() {
  const windows = pooledRows.filter((row) => pooled.term[row] === state.term && pooled.response[row] === getDisplayedResponse())
    .map((row) => ({
      group: "Pooled", color: "#000", time: pooled.time[row], window: `until ${formatTime(pooled.time[row])}`,
      ...getEffectValues(pooled, row),
    }));
  const bases = [...new Set(windows.map(({ base }) => base))];
  return bases.map((base, id) => assignSegments(windows.filter((row) => row.base === base), `pooled ${id}`));
}

function renderWindows(container, windows, name, yTitle, height = data.specs.time.height) {
  for (const row of windows) {
    row.hasDot = windows.length <= MAX_DOTS;
    if (row.hasDot || row.isIsolated || row.isAlarm) row.text =
      joinSentences(formatNumber(row.estimate), row.low != null && `(${formatInterval(row.low, row.high)})`);
    if (!getElement("#time-bands").checked) row.low = row.high = null;
  }
  if (windows.length) renderChart(container, { ...data.specs.time, height }, { windows }, name, yTitle);
  else renderPlaceholder(container, plottedGroups.size ? `These groups have no ${yTitle}.` : "Add a group to draw it.");
}

function showTimeSection() {
  if (!data.is_rolling) return;
  const buildLines = (getValues) =>
    [...plottedGroups].map(([group, color], id) => assignSegments(buildWindowRows(group, getDisplayedResponse(), color, getValues), id));
  const estimates = buildLines((fit) => getEffectValues(terms, termRows[fit]));
  const response = data.responses[getDisplayedResponse()];
  const name = `${response}: ${getSelectedTerm().label} in each window${getElement("#time-bands").checked ? `, with its ${confidenceLabel} interval` : ""}`;
  getElement("#time-name").textContent = name;
  renderWindows(getElement("#time-chart"),
    [...estimates, ...getElement("#time-pooled").checked ? buildPooledLines() : []].flat(), name, getSelectedTerm().label);
  if (fits.holdout_bias) {
    const name = getElement("#backtest-name").textContent =
      `${response}: the mean error in each newest bucket, as the window before predicted it`;
    renderWindows(getElement("#backtest-chart"), buildLines((fit) => ({ estimate: fits.holdout_bias[fit] })).flat(), name, "holdout bias");
  }
  getElement("#plotted-groups").replaceChildren(...[...plottedGroups].map(([group, color], id) => {
    const swatch = createElement("i");
    swatch.style.background = color;
    const isPartial = group.series[getDisplayedResponse()]?.some((fit) => !fits.is_series_complete[fit]);
    const label = group.name + (!estimates[id].length ? " (no estimate in this page)"
      : isPartial ? " (only some windows are in this page)" : "");
    const removeButton = createButton(() =>
      { plottedGroups.delete(group); updateTimeSection(); getElement("#plotted-groups button")?.focus(); }, swatch, label, " ×");
    removeButton.ariaLabel = `Remove ${label}`;
    return removeButton;
  }));
  showGroupSuggestions();
}

function showGroupSuggestions() {
  const text = getElement("#time-search").value;
  const { all, closest } = searchGroups(text);
  const matching = [...new Set([...closest, ...all])].filter((group) => !plottedGroups.has(group));
  const makeAddHandler = (added) => () =>
    { added.forEach(addGroupToChart); updateTimeSection(); getElement("#group-suggestions button")?.focus(); };
  const unlistedCount = matching.length - MAX_SUGGESTIONS;
  getElement("#time-note").textContent = `${formatInteger(plottedGroups.size)} of ${formatCount(groups.size, "group")} shown.`
    + (allFits.length < data.fit_count ? " The result has fits that are not in this page, and may have other groups." : "")
    + ` A line breaks where a window is missing or has no estimate${terms.base ? ", and where its base level changes" : ""}.`
    + (data.alarms?.alarms ? " Red rings are alarms." : "")
    + (groups.size > plottedGroups.size ? ` Not shown${text ? ` (${formatInteger(matching.length)} match)` : ""}:` : "");
  getElement("#group-suggestions").replaceChildren(
    ...matching.slice(0, MAX_SUGGESTIONS).map((group) => createButton(makeAddHandler([group]), `+ ${group.name}`)),
    unlistedCount > 0 ? `and ${formatInteger(unlistedCount)} more` : matching.length > 1
      ? createButton(makeAddHandler(matching), "Add all of these") : "");
  getElement("#group-suggestions").normalize(); // removes empty text nodes, so that the CSS :empty rule hides the list
}

function updateTimeSection() {
  showTimeSection();
  writeUrlState();
}

/** Plot the groups of the selected and the featured fits, and then others, up to INITIAL_SERIES_COUNT. */
function plotDefaultGroups() {
  const featured = [state.selectedFit ?? 0, ...findFeaturedFits().keys()].map((fit) => groups.get(getGroupId(fit)));
  [...new Set([...featured, ...groups.values()])].slice(0, INITIAL_SERIES_COUNT).forEach(addGroupToChart);
}

function initTimeSection() {
  if (!data.is_rolling) return;
  const bySeries = new Map();
  for (const fit of allFits) {
    if (!bySeries.has(fits.series[fit])) {
      const id = getGroupId(fit);
      if (!groups.has(id)) groups.set(id, { name: joinKeys(fit, keys.slice(0, data.group_key_count)), keys: JSON.parse(id), series: [] });
      bySeries.set(fits.series[fit], groups.get(id).series[fits.response[fit]] = []);
    }
    bySeries.get(fits.series[fit]).push(fit);
  }
  searchGroups = createSearchFunction([...groups.values()], (group) => group.keys);
  getElement("#time").hidden = getElement("#plot-group").hidden = false;
  getElement("#backtest").hidden = !fits.holdout_bias;
  getElement("#time-pooled").parentElement.hidden = !pooledRows.length;
  getElement("#time-bands").onchange = getElement("#time-pooled").onchange = updateTimeSection;
  getElement("#time-search").oninput = showGroupSuggestions;
  getElement("#plot-group").onclick = () => {
    addGroupToChart(groups.get(getGroupId(state.selectedFit)));
    updateTimeSection();
    getElement("#time").scrollIntoView();
  };
}
