// The view state as a URL fragment. It uses names and key values, so that a link also works in a later report.
const NULL_KEY = "\0";

/** Write the view state to the URL, and return that URL. */
function writeUrlState() {
  const term = getSelectedTerm();
  const parts = [
    ...state.selectedFit == null ? [] : keys.map((column) => ["fit", column[state.selectedFit] ?? NULL_KEY]),
    [term.is_test ? "test" : "term", term.name],
    state.response != null && ["response", data.responses[state.response]],
    state.search && ["search", state.search],
    tableState.includesPartialMatches && ["match", "all"],
    ...[...state.statuses].map((status) => ["status", status]),
    ...[...state.discoveries].map((kind) => ["discovery", kind]),
    ...listTimeParameters(),
    state.order && ["order", (state.sign < 0 ? "-" : "") + state.order],
  ];
  getElement("#not-found").hidden = getElement("#link").hidden = true;
  getElement("#link-status").textContent = "";
  const fragment = `#${new URLSearchParams(parts.filter(Boolean))}`;
  try {
    history.replaceState(null, "", fragment);
  } catch {
    // replaceState throws if a viewer embeds the page without a URL.
  }
  return location.href.split("#")[0] + fragment;
}

/** Copy the URL of the current view. If the browser refuses, show the URL selected. */
async function copyLink() {
  const url = writeUrlState();
  try {
    await navigator.clipboard.writeText(url);
    getElement("#link-status").textContent = "Link copied.";
  } catch {
    Object.assign(getElement("#link"), { hidden: false, value: url }).select();
    getElement("#link-status").textContent = "Copy the selected link.";
  }
}

/** Return the URL parameters of the time chart: `plot` for each key of each group, and `time` for its settings. */
function listTimeParameters() {
  if (!data.is_rolling) return [];
  return [
    ...[...plottedGroups.keys()].flatMap((group) => group.keys.map((key) => ["plot", key ?? NULL_KEY])),
    !plottedGroups.size && ["time", "empty"],
    !getElement("#time-bands").checked && ["time", "no-intervals"],
    getElement("#time-pooled").checked && ["time", "pooled"],
  ];
}

/** Set the time chart from the URL, and skip the groups that the page lacks. Without any, plot the default groups. */
function readTimeParameters() {
  if (!data.is_rolling) return;
  const parameters = new URLSearchParams(location.hash.slice(1));
  const [values, settings] = [parameters.getAll("plot").map((key) => key === NULL_KEY ? null : key), parameters.getAll("time")];
  plottedGroups.clear();
  while (values.length && data.group_key_count) {
    const group = groups.get(JSON.stringify(values.splice(0, data.group_key_count)));
    if (group) addGroupToChart(group);
  }
  if (!plottedGroups.size && !settings.includes("empty")) plotDefaultGroups();
  getElement("#time-bands").checked = !settings.includes("no-intervals");
  getElement("#time-pooled").checked = settings.includes("pooled");
}

/** Set `state` from the URL, except for the selected fit: return that, null if the page lacks it, or undefined if none is named. */
function readUrlState() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const [termName, fitKeys, order] = [parameters.get("test") ?? parameters.get("term"), parameters.getAll("fit"), parameters.get("order")];
  const term = data.term_list.findIndex(({ name, is_test: isTest }) => name === termName && isTest === parameters.has("test"));
  const response = data.responses.indexOf(parameters.get("response"));
  const availableStatuses = [...getElement("#statuses").children].map((toggle) => toggle.name);
  Object.assign(state, {
    term: term < 0 ? data.main_term : term,
    response: response < 0 ? null : response,
    search: parameters.get("search") ?? "",
    statuses: new Set(parameters.getAll("status").filter((status) => availableStatuses.includes(status))),
    discoveries: new Set(parameters.getAll("discovery").filter((kind) => DISCOVERY_KINDS.includes(kind))),
    order: order?.replace(/^-/, "") ?? null,
    sign: order?.startsWith("-") ? -1 : 1,
  });
  tableState.includesPartialMatches = parameters.has("match");
  const hasLinkedKeys = (fit) => keys.every((column, index) => (column[fit] ?? NULL_KEY) === fitKeys[index]);
  const fit = fitKeys.length ? allFits.find(hasLinkedKeys) ?? null : undefined;
  const missing = [
    fitKeys.length && fit == null && `the fit ${fitKeys.join(" · ").replaceAll(NULL_KEY, "NULL")}`,
    termName != null && term < 0 && `the term ${termName}`,
  ].filter(Boolean);
  Object.assign(getElement("#not-found"),
    { hidden: !missing.length, textContent: `This page doesn't have ${missing.join(" or ")}, which its address names.` });
  return fit;
}
