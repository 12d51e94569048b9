// Page initialization, and re-rendering when the view state changes.
/** Show the details of `fit`, or none if it is null. */
function selectFit(fit) {
  const previousResponse = getDisplayedResponse();
  state.selectedFit = fit;
  markSelectedRow();
  writeUrlState();
  if (getDisplayedResponse() !== previousResponse) return showCharts();
  showFit();
  showPooledEstimates();
}

function openFit(fit) {
  selectFit(fit);
  enqueueRender(() => getElement("#close").scrollIntoView());
}

/** List the discoveries of one `kind` for a term, without any other filter. */
function listDiscoveries(term, kind) {
  const response = hasMultipleResponses ? getDisplayedResponse() : null;
  Object.assign(state, { term, response, search: "", statuses: new Set(), discoveries: new Set([kind]), order: "q", sign: 1 });
  showSelection();
  enqueueRender(() => getElement("#fits-title").scrollIntoView());
}

/** Return the fit with the group and window of `fit` and the selected response, or `fit` if the page has none. */
function findCounterpart(fit) {
  if (fit == null || state.response == null) return fit;
  const otherKeys = keys.filter((_, index) => index !== data.group_key_count);
  return allFits.find((other) => fits.response[other] === state.response && otherKeys.every((column) => column[other] === column[fit])) ?? fit;
}

function showCharts() {
  showFindings();
  showFeaturedFits();
  showFit();
  showDistributions();
  showPooledEstimates();
  showTimeSection();
}

function indexTermRows() {
  termRows.fill(-1);
  terms.term.forEach((term, row) => { if (term === state.term) termRows[terms.fit[row]] = row; });
}

function handleSelectorChange() {
  state.term = getElement("#term").selectedIndex;
  state.response = getElement("#response").selectedIndex ? getElement("#response").selectedIndex - 1 : null;
  showSelection();
}

function showControlsAndTable() {
  getElement("#term").selectedIndex = state.term;
  getElement("#response").selectedIndex = (state.response ?? -1) + 1;
  getElement("#search").value = state.search;
  indexTermRows();
  showTable();
}

/** Render the page after a change of the term, the response or the filters. */
function showSelection() {
  showControlsAndTable();
  state.selectedFit = chooseListedFit(findCounterpart(state.selectedFit));
  markSelectedRow();
  showCharts();
  writeUrlState();
}

/** Apply the view state in the URL. If it names no fit, select the first featured fit. */
function applyUrlState() {
  const linkedFit = findCounterpart(readUrlState());
  showControlsAndTable();
  const isListed = (fit) => tableState.matching.includes(fit);
  state.selectedFit = linkedFit === undefined ? chooseListedFit([...findFeaturedFits().keys()].find(isListed)) : linkedFit;
  showPage(linkedFit == null ? 0 : Math.max(0, Math.floor(tableState.matching.indexOf(linkedFit) / getPageSize())));
  readTimeParameters();
}

function scrollToLinkedFit() {
  if (location.hash) enqueueRender(() =>
    [getElement("#fit-figure"), getElement("#not-found")].forEach((node) => node.scrollIntoView({ block: "nearest" })));
}

getElement("#term").append(...data.term_list.map((term) => createElement("option", {}, formatTermTitle(term))));
getElement("#response").append(...["All", ...data.responses].map((name) => createElement("option", {}, name)));
getElement("#response").parentElement.hidden = !hasMultipleResponses;
getElement("#across-lead").textContent = `Choose a term${hasMultipleResponses ? " or a response" : ""} above to see its distribution.`;
getElement("#term").onchange = getElement("#response").onchange = handleSelectorChange;
getElement("#copy-link").onclick = copyLink;
getElement("#loading").hidden = true;
getElement("main").hidden = false;
document.querySelectorAll(".scroll").forEach(watchOverflow);
initTable();
initTimeSection();
applyUrlState();
initHoldoutSection();
initChangesSection();
showLegend();
showCharts();
scrollToLinkedFit();

addEventListener("hashchange", () => {
  applyUrlState();
  showCharts();
  scrollToLinkedFit();
});
let [renderedWidth, resizeTimer] = [innerWidth];
addEventListener("resize", () => {
  clearTimeout(resizeTimer);
  // Mobile browsers also fire `resize` when the address bar collapses.
  if (innerWidth !== renderedWidth) resizeTimer = setTimeout(() => { renderedWidth = innerWidth; showCharts(); }, 150);
});
