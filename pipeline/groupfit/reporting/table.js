// The table of fits. Search and sort cover all fits, but only the current page is in the DOM.
const tableState = { columns: [], page: 0, sorted: allFits, matching: allFits, includesPartialMatches: false };
const getPageSize = () => +getElement("#size").value;
const searchFits = createSearchFunction(allFits, (fit) => keys.map((column) => column[fit]));

/** Return a function from a fit to its sort rank in a text `column`. An all-numeric column sorts numerically. */
function makeRankGetter(column) {
  const distinct = [...new Set(column)].filter((text) => text != null);
  const collator = new Intl.Collator("en", { numeric: true });
  const isNumeric = distinct.every((text) => text.trim() && !Number.isNaN(+text));
  distinct.sort(isNumeric ? (a, b) => a - b || collator.compare(a, b) : collator.compare);
  const ranks = new Map(distinct.map((text, rank) => [text, rank]));
  return (fit) => ranks.get(column[fit]);
}

/** Format a term's change since the previous run, or the reason that it has none. */
function formatChange(row) {
  if (terms.change[row] != null || terms.estimate[row] == null || getRowTerm(row).is_test) return formatNumber(terms.change[row]);
  return terms.previous_estimate[row] == null ? "new" : "new base";
}

const formatMetric = ({ name, value_type: valueType }, fit) => (valueType === "count" ? formatInteger : formatNumber)(fits[name][fit]);
const makeTermColumn = (name, label) =>
  ({ name, label, makeSortKey: () => makeTermGetter(name), formatCell: (fit) => formatNumber(makeTermGetter(name)(fit)) });
/** Return a column that formats the selected term's row of `terms` with `formatRow`. */
const makeRowColumn = (label, formatRow) => ({ label, formatCell: (fit) => termRows[fit] < 0 ? "–" : formatRow(termRows[fit]) });

/** Return the sort key for q, which keeps the positive discoveries, the negative ones and the other fits apart. */
function makeDiscoveryRankGetter() {
  const ranks = new Float64Array(allFits.length);
  const getQ = makeTermGetter("q");
  const getSection = (fit) => [...DISCOVERY_KINDS, null].indexOf(classifyDiscovery(termRows[fit]));
  allFits.filter((fit) => getQ(fit) != null).map((fit) => [fit, getSection(fit), getQ(fit)])
    .sort((a, b) => a[1] - b[1] || a[2] - b[2]).forEach(([fit], index) => { ranks[fit] = index + 1; });
  return (fit) => ranks[fit] || null;
}

const keyColumns = data.keys.map((label, index) => ({ name: `key${index}`, label, makeSortKey: () => makeRankGetter(keys[index]) }));
const absoluteChangeColumn =
  { name: "size_of_change", makeSortKey: () => (fit) => makeTermGetter("change")(fit) && Math.abs(makeTermGetter("change")(fit)) };

/** Return the table columns in which at least one fit has a value for the selected term. */
function listVisibleColumns() {
  const term = getSelectedTerm();
  return [
    { ...makeTermColumn("estimate"), ...makeRowColumn(getEffectHeading(term), (row) => formatEffect(term, terms.estimate[row])) },
    makeRowColumn(`${confidenceLabel} interval`, (row) => formatEffectInterval(term, terms.ci_low[row], terms.ci_high[row])),
    makeRowColumn("result", formatDiscovery),
    makeRowColumn("base rate", (row) => formatRate(terms.base_rate?.[row])),
    { ...makeTermColumn("rate"), ...makeRowColumn("rate", (row) => formatRate(terms.rate?.[row])) },
    ...isExponentiated(term) ? [makeRowColumn("coefficient", (row) => formatNumber(terms.estimate[row]))] : [],
    ...[["se", "std. error"], ["f", "F"], ["p", "p"]].map((names) => makeTermColumn(...names)),
    { ...makeTermColumn("q", "q"), makeSortKey: makeDiscoveryRankGetter },
    { ...makeTermColumn("shrunk"), ...makeRowColumn("shrunk", formatShrunk) },
    { ...makeTermColumn("change"), ...makeRowColumn("change", (row) => terms.change ? formatChange(row) : "–") },
    makeRowColumn("relative to", (row) => terms.relative_to?.[row] ?? "–"),
    ...data.metrics.filter((metric) => metric.is_in_table)
      .map((metric) => ({ ...metric, makeSortKey: () => makeFitGetter(metric.name), formatCell: (fit) => formatMetric(metric, fit) })),
  ].filter(({ formatCell }) => allFits.some((fit) => formatCell(fit) !== "–"));
}

const statusColumn = { name: "status", label: "status", makeSortKey: () => makeRankGetter(fits.status) };

function showTable() {
  tableState.columns = listVisibleColumns();
  const createHeading = ({ name, label, makeSortKey }) =>
    makeSortKey ? Object.assign(createButton(() => sortByColumn(name), label), { name }) : label;
  getElement("#fits thead").replaceChildren(createElement("tr", {},
    createElement("th", { scope: "col" }, ...(keys.length ? keyColumns.map(createHeading) : ["group"])),
    ...tableState.columns.map((column) => createElement("th", { scope: "col" }, createHeading(column))),
    createElement("th", { scope: "col", className: "text" }, createHeading(statusColumn))));
  showDiscoveryToggles();
  sortFits();
}

/** Show a filter for each kind of discovery of the selected term, with its count over all fits. */
function showDiscoveryToggles() {
  const counts = sumDiscoveries(({ term, response }) => term === state.term && (state.response ?? response) === response);
  const labels = { positive: "clearly higher", negative: "clearly lower", rejected: "rejected" };
  const createToggle = (name) => Object.assign(createButton(() => {
    if (!state.discoveries.delete(name)) state.discoveries.add(name);
    applyFilters();
  }, createStatusDot(name), createElement("b", {}, formatInteger(counts[name])), ` ${labels[name]}`), { name });
  getElement("#discoveries").replaceChildren(...DISCOVERY_KINDS.filter((name) => counts[name] || state.discoveries.has(name)).map(createToggle));
}

/** Filter the table, and keep the selected fit among its rows. */
function applyFilters() {
  filterFits();
  selectFit(chooseListedFit(state.selectedFit));
}

/** Return `fit` if the table lists it. Otherwise return the first match, the latest window of a lone group, or null. */
function chooseListedFit(fit) {
  const { matching } = tableState;
  if (matching.includes(fit)) return fit;
  const isOneSeries = data.is_rolling && matching.length && matching.every((other) => getGroupId(other) === getGroupId(matching[0]));
  return isOneSeries ? matching.reduce((a, b) => Math.max(a, b)) : matching[0] ?? null;
}

function sortByColumn(name, sign = state.order === name ? -state.sign : 1) {
  Object.assign(state, { order: name, sign });
  sortFits();
  writeUrlState();
}

function sortFits() {
  const column = [...keyColumns, ...tableState.columns, statusColumn, absoluteChangeColumn].find(({ name }) => name === state.order);
  for (const heading of getElement("#fits thead").rows[0].cells) heading.removeAttribute("aria-sort");
  for (const button of getElement("#fits thead").querySelectorAll("button")) {
    button.dataset.sort = button.name === state.order ? state.sign : "";
    if (button.name === state.order) button.parentElement.ariaSort = state.sign > 0 ? "ascending" : "descending";
  }
  const values = column ? allFits.map(column.makeSortKey()) : [];
  // Missing values sort last in both directions.
  tableState.sorted = allFits.filter((fit) => values[fit] != null)
    .sort((a, b) => state.sign * (values[a] - values[b]))
    .concat(allFits.filter((fit) => values[fit] == null));
  filterFits();
}

function filterFits() {
  const { statuses, discoveries, response, search } = state;
  const passesFilters = (fit) => (response == null || fits.response[fit] === response)
    && (!discoveries.size || discoveries.has(classifyDiscovery(termRows[fit])))
    && (!statuses.size || statuses.has(fits.status[fit]) || (statuses.has("alarm") && isAlarm(fit)));
  const { all, closest } = searchFits(search);
  const matches = new Set((tableState.includesPartialMatches ? all : closest).filter(passesFilters));
  tableState.matching = tableState.sorted.filter((fit) => matches.has(fit));

  const [partialMatchCount, pageFitCount] = [all.filter(passesFilters).length - matches.size, allFits.length];
  const orderNotes = new Map([[absoluteChangeColumn.name, ", largest change first"], ["q", ", with the higher, lower and unclear ones apart"]]);
  const isFiltered = splitWords(search).length || statuses.size || discoveries.size || response != null;
  getElement("#count").textContent = (isFiltered
    ? `${formatInteger(matches.size)} of ${formatCount(pageFitCount, fitNoun)} match` : formatCount(pageFitCount, fitNoun))
    + (pageFitCount < data.fit_count ? ` in this page, of ${formatInteger(data.fit_count)} in the result` : "")
    + `. Estimates are of ${formatTermTitle(getSelectedTerm())}${orderNotes.get(state.order) ?? ""}.`;
  Object.assign(getElement("#partial-matches"),
    { hidden: !partialMatchCount, textContent: `Add ${formatInteger(partialMatchCount)} more, matching less closely` });
  getElement("#download").textContent = `Download ${formatCount(matches.size, "row")} as CSV`;
  for (const toggle of getElement("#statuses").children) toggle.ariaPressed = String(statuses.has(toggle.name));
  for (const toggle of getElement("#discoveries").children) toggle.ariaPressed = String(discoveries.has(toggle.name));
  showPage(0);
}

function showPage(page) {
  const [size, matches] = [getPageSize(), tableState.matching.length];
  if (page < 0 || (page && page * size >= matches)) return false;
  tableState.page = page;
  const shown = tableState.matching.slice(page * size, (page + 1) * size);
  getElement("#fits tbody").replaceChildren(...shown.map(createTableRow));
  getElement("#fits").parentElement.scrollTop = 0;
  getElement("#range").textContent = matches ? `${formatInteger(page * size + 1)}–${formatInteger(page * size + shown.length)} of ${formatInteger(matches)}` : `No ${fitNoun} matches`;
  getElement("#previous").ariaDisabled = String(!page);
  getElement("#next").ariaDisabled = String((page + 1) * size >= matches);
  markSelectedRow();
  return true;
}

function createTableRow(fit) {
  const name = createElement("button", { type: "button" }, formatFitName(fit));
  if (data.is_rolling) name.append(createElement("small", {}, formatWindowName(fit)));
  const status = createCell("status", createStatusDot(fits.status[fit]),
    fits.status[fit], ...isAlarm(fit) ? [" ", createStatusDot("alarm"), "alarm"] : []);
  status.className = "text";
  const row = createElement("tr", { fit }, createElement("th", { scope: "row" }, name),
    ...tableState.columns.map(({ label, formatCell }) => createCell(label, formatCell(fit))), status);
  row.onclick = () => {
    selectFit(fit);
    // Show as much of the chart as possible while the row stays visible.
    enqueueRender(() => [getElement("#fit-figure"), row].forEach((node) => node.scrollIntoView({ block: "nearest" })));
  };
  return row;
}

function markSelectedRow() {
  for (const row of getElement("#fits tbody").rows) row.ariaCurrent = String(row.fit === state.selectedFit);
}

function handleRowKeydown(event) {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!step) return;
  event.preventDefault();
  const { rows } = getElement("#fits tbody");
  let row = rows[event.target.closest("tr").sectionRowIndex + step];
  if (!row && showPage(tableState.page + step)) row = rows[step > 0 ? 0 : rows.length - 1];
  if (!row) return;
  row.querySelector("button").focus();
  selectFit(row.fit);
}

function handleSearchInput() {
  state.search = getElement("#search").value;
  tableState.includesPartialMatches = false;
  applyFilters();
}

function initTable() {
  const alarms = data.alarms?.alarms
    ? [{ name: "alarm", count: data.alarms.alarms, description: "The scored rows don't follow the fit." }] : [];
  getElement("#statuses").append(...[...data.statuses, ...alarms].map(({ name, count: total, description }) =>
    Object.assign(createButton(() => {
    if (!state.statuses.delete(name)) state.statuses.add(name);
    applyFilters();
  }, createStatusDot(name), createElement("b", {}, formatInteger(total)),
    ` ${name} `, createElement("small", {}, description)), { name })));
  getElement("#search").oninput = handleSearchInput;
  getElement("#partial-matches").onclick = () => {
    tableState.includesPartialMatches = true;
    applyFilters();
    getElement("#search").focus();
  };
  getElement("#size").onchange = () => showPage(0);
  getElement("#previous").onclick = () => showPage(tableState.page - 1);
  getElement("#next").onclick = () => showPage(tableState.page + 1);
  getElement("#download").onclick = downloadCsv;
  getElement("#fits tbody").onkeydown = handleRowKeydown;
}
