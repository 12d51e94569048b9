// CSV download of the filtered, sorted table, with the result's column names and full precision.
const CSV_TERM_COLUMNS = ["estimate", "se", "ci_low", "ci_high", "f", "df", "p", "q",
  "shrunk", "shrunk_se", "previous_estimate", "change", "relative_to", "carries_dropped"];
const CSV_FIT_COLUMNS = [...data.metrics.map(({ name }) => name), "holdout_q", "status", "dropped_terms"];

/** Return [header, getValue] pairs for the selected term's ratios, percent changes, rates and classifications. */
function listDerivedColumns() {
  const { scale } = getSelectedTerm();
  const convertColumns = (names, targetScale) => ["estimate", "ci_low", "ci_high"].map((source, index) =>
    [names[index], (fit) => convertToEffect({ scale: targetScale }, makeTermGetter(source)(fit))]);
  return [
    ...isExponentiated({ scale }) ? convertColumns(["ratio", "ratio_low", "ratio_high"], "odds_ratio") : [],
    ...scale === "percent" ? convertColumns(["percent", "percent_low", "percent_high"], "percent") : [],
    ...["rate", "base_rate"].filter((name) => terms[name]).map((name) => [name, makeTermGetter(name)]),
    ...isBacktest ? ["bucket_start", "observed", "expected"].map((name) => [name, makeFitGetter(name)]) : [],
    ["discovery", (fit) => classifyDiscovery(termRows[fit])],
    ["is_shrinkage_exempt", (fit) => isShrinkageExempt(termRows[fit])],
  ];
}

/** Quote text, with an apostrophe if a spreadsheet would evaluate it as a formula. NULL is an empty field. */
function formatCsvField(value) {
  if (typeof value !== "string") return value ?? "";
  const isFormula = /^[\s\0]*[-+=@]/.test(value) && !/^-\d+(\.\d+)?(e[-+]?\d+)?$/.test(value);
  return `"${isFormula ? "'" : ""}${value.replaceAll('"', '""')}"`;
}

function downloadCsv() {
  const { name, is_test: isTest } = getSelectedTerm();
  const values = [
    [isTest ? "test" : "term", () => name],
    ...CSV_TERM_COLUMNS.filter((column) => terms[column]).map((column) => [column, makeTermGetter(column)]),
    ...CSV_FIT_COLUMNS.filter((column) => fits[column]).map((column) => [column, makeFitGetter(column)]),
  ];
  const getKeyHeader = (key) => values.some(([column]) => column === key.toLowerCase()) ? `${key}_key` : key;
  const keyHeaders = data.keys.map(getKeyHeader);
  // Derived columns come last and yield to a key of the same name, so that the other columns keep name and position.
  const derived = listDerivedColumns().map(([column, getValue]) =>
    [keyHeaders.some((key) => key.toLowerCase() === column) ? `${column}_value` : column, getValue]);
  const columns = [...keyHeaders.map((key, index) => [key, makeFitGetter(`key${index}`)]), ...values, ...derived];
  const formatLine = (fields) => `${fields.map(formatCsvField).join(",")}\r\n`;
  const rows = tableState.matching.map((fit) => formatLine(columns.map(([, getValue]) => getValue(fit))));
  // Without a byte order mark, Excel doesn't read the file as UTF-8.
  const file = new Blob(["\ufeff", formatLine(columns.map(([column]) => column)), rows.join("")], { type: "text/csv" });
  const link = createElement("a",
    { href: URL.createObjectURL(file), download: allFits.length < data.fit_count ? "some-fits.csv" : "fits.csv" });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
