// The page's data and view state. All scripts are concatenated into one module, and this one comes first.
const getElement = (selector) => document.querySelector(selector);

async function decodePageData(text) {
  let bytes = Uint8Array.fromBase64?.(text);
  if (!bytes) {
    const binary = atob(text);
    bytes = new Uint8Array(binary.length);
    for (let index = 0; index < binary.length; index++) bytes[index] = binary.charCodeAt(index);
  }
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

const data = await decodePageData(getElement("#data").textContent).catch((error) => { showCorruptionError(); throw error; });
getElement("#data").remove();
const { fits, lines, terms, points, pooled, captions } = data;
const makeRange = (from, to) => Array.from({ length: to - from }, (_, step) => from + step);
const allFits = makeRange(0, fits.position.length);
const keys = data.keys.map((_, index) => fits[`key${index}`]);
const hasMultipleResponses = data.responses.length > 1;
const confidenceLabel = `${+(data.confidence * 100).toPrecision(10)}%`;
const fitNoun = data.is_rolling ? "window" : "fit";

/** The view state, mirrored in the URL. `term` indexes data.term_list, and `selectedFit` and `order` may be null. */
const state = { selectedFit: 0, term: data.main_term, response: null, search: "", statuses: new Set(), discoveries: new Set(), order: null, sign: 1 };
const getSelectedTerm = () => data.term_list[state.term];
const formatTermTitle = (term) => term.is_test ? `test ${term.name}` : term.name;
const termRows = new Int32Array(allFits.length); // each fit's row in `terms` for the selected term, or -1
const makeTermGetter = (name) => (fit) => terms[name]?.[termRows[fit]] ?? null;
const makeFitGetter = (name) => (fit) => fits[name]?.[fit] ?? null;
const isAlarm = (fit) => (makeFitGetter("holdout_q")(fit) ?? 1) < data.alarms?.rate;

/** Return the response index for charts that can show only one response. */
const getDisplayedResponse = () => state.response ?? fits.response[state.selectedFit] ?? 0;
const formatKey = (value) => value === "" ? "(empty)" : value ?? "NULL";
const joinKeys = (fit, columns) => columns.map((column) => formatKey(column[fit])).join(" · ") || "All rows";
const formatFitName = (fit) => joinKeys(fit, data.is_rolling ? keys.slice(0, -2) : keys);
const formatGroupName = (fit) => data.group_key_count === 1 && /^-?\d+$/.test(keys[0][fit])
  ? `${data.keys[0]} ${keys[0][fit]}` : joinKeys(fit, keys.slice(0, data.group_key_count)); // a bare number names nothing
const formatWindowName = (fit) => data.is_rolling ? `${keys.at(-2)[fit] ?? "the start"} until ${keys.at(-1)[fit]}` : "";
const formatFullName = (fit) => formatFitName(fit) + (data.is_rolling ? `, ${formatWindowName(fit)}` : "");
const getGroupId = (fit) => JSON.stringify(keys.slice(0, data.group_key_count).map((column) => column[fit]));
const getRecord = (table, row) => Object.fromEntries(Object.keys(table).map((name) => [name, table[name][row]]));
const joinSentences = (...parts) => parts.filter(Boolean).join(" ");
const capitalizeText = (text) => text[0].toUpperCase() + text.slice(1);

/** Return the row indices of `fit` in a table that is sorted by fit, by binary search. */
function findFitRows(table, fit) {
  const column = table.fit;
  const findLowerBound = (target) => {
    let [low, high] = [0, column.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (column[middle] < target) low = middle + 1;
      else high = middle;
    }
    return low;
  };
  return makeRange(findLowerBound(fit), findLowerBound(fit + 1));
}
